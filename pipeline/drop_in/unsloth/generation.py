"""`fast_generate`, which takes and returns what vLLM does, but runs transformers in the script's own process."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from transformers import StoppingCriteria

from actors.errors import InputError, summary
from pipeline.drop_in.user_model import as_peft_model

_ROWS = 32  # sequences that are decoded at once
_REQUESTED = "lora_request"  # the name of a requested adapter while it is loaded
_UNSUPPORTED = (
    *("presence_penalty", "frequency_penalty", "logprobs", "prompt_logprobs", "logit_bias", "bad_words"),
    *("allowed_token_ids", "structured_outputs"),
)


@dataclass(kw_only=True)
class SamplingParams:
    """Stands in for `vllm.SamplingParams` where vLLM is not installed, with the same names and defaults."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


vLLMSamplingParams = SamplingParams


@dataclass(frozen=True)
class LoRARequest:
    lora_path: str | None  # None stands for the model's own adapter, as it is in memory


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]


def load_lora(model: Any, save_directory: Any = None, load_tensors: bool = False) -> LoRARequest:
    """Returns a `lora_request` for `fast_generate`. As in Unsloth, the model itself does not change."""
    if load_tensors:
        return LoRARequest(None)
    if not os.path.isfile(os.path.join(save_directory or "", "adapter_config.json")):
        raise InputError(f"load_lora: {save_directory} holds no adapter. Write one with model.save_lora.")
    return LoRARequest(os.path.abspath(save_directory))


def fast_generate(
    model: Any, prompts: Any = None, sampling_params: Any = None, lora_request: Any = None, use_tqdm: Any = None
) -> list[RequestOutput]:
    """As in Unsloth, the base model answers unless `lora_request` names an adapter."""
    tokenizer = model.fast_tokenizer
    prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    encoded = [_encoded(prompt, tokenizer) for prompt in prompts]
    params = _read(sampling_params or SamplingParams())
    rows = [ids for _, ids in encoded for _ in range(params.n)]
    completions = []
    with _serving(model, lora_request) as served, torch.random.fork_rng(enabled=params.seed is not None):
        if params.seed is not None:
            torch.manual_seed(params.seed)
        for start in range(0, len(rows), _ROWS):
            completions += _complete(served, tokenizer, rows[start : start + _ROWS], params)
    remaining = iter(completions)
    return [
        RequestOutput(text, ids, [CompletionOutput(index, *next(remaining)) for index in range(params.n)])
        for text, ids in encoded
    ]


def generate(model: Any, inputs: Any = None, *arguments: Any, **options: Any) -> Any:
    """Scripts pass what `apply_chat_template` returns as the ids, since that was a tensor in transformers 4."""
    if isinstance(options.get("input_ids"), Mapping):
        inputs = options.pop("input_ids")
    if isinstance(inputs, Mapping):
        inputs, options = None, {**inputs, **options}
    return type(model).generate(model, inputs, *arguments, **options)


METHODS = (fast_generate, generate, load_lora)


def _encoded(prompt: Any, tokenizer: Any) -> tuple[str | None, list[int]]:
    if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
        return prompt.get("prompt"), list(prompt["prompt_token_ids"])
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    if not isinstance(text, str) or not text:
        raise InputError("fast_generate takes texts. For a chat, use tokenizer.apply_chat_template(tokenize=False).")
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return text, tokenizer(text, add_special_tokens=not has_bos)["input_ids"]


def _read(given: Any) -> SamplingParams:
    """Copies our `SamplingParams` or vLLM's."""
    if isinstance(given, Sequence | Mapping):
        raise InputError(f"sampling_params should be one SamplingParams, not a {type(given).__name__}.")
    for name in _UNSUPPORTED:
        if getattr(given, name, None):
            raise InputError(f"fast_generate does not support {name}. Remove it, or serve the saved model with vLLM.")
    return SamplingParams(**{name: getattr(given, name, default) for name, default in vars(SamplingParams()).items()})


@contextmanager
def _serving(model: Any, request: Any) -> Iterator[Any]:
    """Yields the model with the requested adapter or with none, and then leaves it as it was."""
    adapted = as_peft_model(model)
    trains = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    with ExitStack() as stack:
        for parameter, requires_grad in trains:  # peft changes these whenever it switches adapters.
            stack.callback(setattr, parameter, "requires_grad", requires_grad)
        stack.callback(model.train, model.training)
        if request is None and adapted:
            stack.enter_context(adapted.disable_adapter())
        elif request is not None and request.lora_path:
            try:
                if adapted:
                    adapted.load_adapter(request.lora_path, _REQUESTED)
                    stack.callback(adapted.delete_adapter, _REQUESTED)
                    stack.callback(adapted.set_adapter, adapted.active_adapter)
                    adapted.set_adapter(_REQUESTED)
                else:
                    stack.callback(PeftModel.from_pretrained(model, request.lora_path).unload)
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(f"{request.lora_path} does not fit this model ({summary(error)}).") from None
        yield model.eval()


class _Ends(StoppingCriteria):
    """Finds where each row ends. transformers' own stop strings can also match across the end of the prompt."""

    def __init__(self, tokenizer: Any, start: int, stop_ids: set[int], params: SamplingParams) -> None:
        self.strings = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
        self.lengths: dict[int, int] = {}  # by row
        self._tokenizer, self._start, self._stop_ids, self._params = tokenizer, start, stop_ids, params
        self._tail = 1 + max((len(string.encode()) for string in self.strings), default=0)  # in tokens

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        new = input_ids[:, self._start :]
        for row, tail in enumerate(new[:, -self._tail :].tolist()):
            text = self._tokenizer.decode(tail, skip_special_tokens=self._params.skip_special_tokens)
            has_string = new.shape[1] > self._params.min_tokens and any(string in text for string in self.strings)
            if tail[-1] in self._stop_ids or has_string:
                self.lengths.setdefault(row, new.shape[1])
        return torch.tensor([row in self.lengths for row in range(len(new))], device=input_ids.device)


def _complete(
    model: Any, tokenizer: Any, rows: list[list[int]], params: SamplingParams
) -> list[tuple[str, list[int], str]]:
    """Returns each row's text, token ids and finish reason."""
    inputs = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(model.device)
    start = inputs["input_ids"].shape[1]
    limit = model.max_seq_length or model.config.get_text_config().max_position_embeddings
    room = [min(params.max_tokens or limit, limit - len(row)) for row in rows]
    if min(room) < 1:
        raise InputError(f"a prompt of {start} tokens leaves no room in max_seq_length ({limit}). Raise that.")

    listed = model.generation_config.eos_token_id
    eos_ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
    stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_ids)}
    ends = _Ends(tokenizer, start, stop_ids, params)
    # Every option is given, because transformers would fill a missing one from the model's generation config.
    options = {"temperature": float(params.temperature), "top_p": params.top_p, "top_k": max(params.top_k, 0)}
    sequences = model.generate(
        **inputs,
        **options | {"min_p": params.min_p} if params.temperature else {},
        do_sample=params.temperature > 0,
        repetition_penalty=float(params.repetition_penalty),
        max_new_tokens=max(room),
        max_length=None,
        min_new_tokens=params.min_tokens,
        eos_token_id=sorted(stop_ids) or None,
        pad_token_id=tokenizer.pad_token_id,
        stopping_criteria=[ends],
        use_cache=True,
    )

    completions = []
    for row, ids in enumerate(sequences[:, start:].tolist()):
        has_stopped = ends.lengths.get(row, limit) <= room[row]
        ids = ids[: ends.lengths[row] if has_stopped else room[row]]
        shown = ids[:-1] if ids[-1] in stop_ids and not params.include_stop_str_in_output else ids
        text = tokenizer.decode(shown, skip_special_tokens=params.skip_special_tokens)
        for string in ends.strings if has_stopped else ():
            before, found, _ = text.partition(string)
            text = before + found * params.include_stop_str_in_output
        completions.append((text, ids, "stop" if has_stopped else "length"))
    return completions
