"""One sequence-classification model and its tokenizer. Importing this module loads torch."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from .._failure import Failed
from .._text import Completion
from .chat import ChatWriter


def describe(name: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """Load and validate a classifier's config and tokenizer, without its weights."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot read the reward model {name!r}; give a Hub id or a model's folder: {error}"
        ) from error
    kinds = config.architectures or []
    remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if kinds and not remote and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise ValueError(
            f"{name!r} is a {kinds[0]}, not a sequence classifier, so its scores would be random; "
            "name a trained reward model, or use `judge` for a chat model"
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Without its files, a tokenizer loads as empty.
        raise ValueError(f"the reward model {name!r} has no tokenizer; save one beside it")
    folder = Path(name)
    if folder.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise ValueError(f"the folder {name!r} holds no weights; save the model there with save_pretrained")
    return config, tokenizer


class Classifier:
    """A loaded reward model, which turns a prompt and a completion into logits as TRL does."""

    def __init__(self, name: str, device: str, dtype: str, trust_remote_code: bool) -> None:
        self.name = name
        self._lock = threading.Lock()  # A tokenizer's truncation settings are shared between threads.
        _, self._tokenizer = describe(name, trust_remote_code)
        self._chat = ChatWriter(self._tokenizer)
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # A mismatch is reported below, with the weights' names.
        )
        untrained = sorted({*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])})
        if untrained:
            raise ValueError(
                f"{name!r} has no weights that fit {', '.join(untrained[:3])}, so its scores would be random; "
                "name a checkpoint that was trained and saved as a sequence classifier"
            )
        self._model = model.to(device).eval()
        self.config = model.config
        # A decoder scores its last token that is not padding, and TRL pads with EOS when there is no pad token.
        pad = self._tokenizer.pad_token_id
        self._pad = self._tokenizer.eos_token_id if pad is None else pad
        self.config.get_text_config().pad_token_id = self._pad
        self.config.get_text_config().use_cache = False
        self.context = _context(model, self._tokenizer)

    def encode(
        self, prompt: Completion, completion: Completion, special_tokens: bool | None, limit: int, too_long: str
    ) -> list[int] | Failed:
        templated = False
        if isinstance(prompt, str) and isinstance(completion, str):
            text = prompt + completion
        else:
            templated = bool(self._tokenizer.chat_template)
            text = self._chat.write(prompt, completion)
        if special_tokens is None:  # TRL adds no special tokens, but an encoder's head reads [CLS].
            special_tokens = not templated and self._tokenizer.cls_token_id is not None
        with self._lock:
            self._tokenizer.truncation_side = "left" if too_long == "keep_end" else "right"
            cut = {} if too_long == "fail" else {"truncation": True, "max_length": limit}
            text = text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
            ids = self._tokenizer(text, add_special_tokens=special_tokens, verbose=False, **cut)["input_ids"]
        if len(ids) > limit:
            return Failed(
                f"prompt and completion are {len(ids)} tokens, and {self.name} takes {limit}; "
                "shorten them, or set args.too_long to keep_end or keep_start",
                by_text=True,
            )
        return ids or Failed("prompt and completion are both empty", by_text=True)

    @torch.inference_mode()
    def logits(self, rows: Sequence[list[int]], batch_size: int) -> torch.Tensor:  # (rows, labels)
        result = torch.empty(len(rows), self.config.num_labels)
        by_length = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        size = 1 if self._pad is None else batch_size
        for start in range(0, len(rows), size):
            batch = by_length[start : start + size]
            width = len(rows[batch[-1]])
            ids = [rows[index] + [self._pad] * (width - len(rows[index])) for index in batch]
            mask = [[int(position < len(rows[index])) for position in range(width)] for index in batch]
            ids_tensor, mask_tensor = torch.tensor([ids, mask], device=self._model.device)  # (batch, width) each
            result[batch] = self._model(input_ids=ids_tensor, attention_mask=mask_tensor).logits.float().cpu()
        return result


def _context(model: Any, tokenizer: Any) -> int:
    """Return the number of tokens that both the model and its tokenizer accept."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    if padding is not None:  # RoBERTa's positions start after the padding index.
        positions -= padding + 1
    return int(min(limit for limit in (positions, tokenizer.model_max_length, 2**31) if limit > 0))
