"""`grpo chat`: talking to a trained model, prompted as it was in training."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import TextStreamer

from actors.errors import InputError
from actors.generation.decoding import is_at_stop
from actors.types import Sampling
from pipeline.commands.trained_model import TrainedModel, load_trained
from pipeline.commands.trained_run import TrainedRun
from pipeline.config.schema import Config
from pipeline.inputs.encoding import prompt_ids
from pipeline.text import escaped

log = logging.getLogger("grpo")

_NEW, _EXIT = "/new", "/exit"


class _Streamer(TextStreamer):
    """Prints the answer as it comes, with control characters spelled out."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(escaped(text), end="\n" if stream_end else "", flush=True)


class Conversation:
    """The turns so far, and the model that answers the next question."""

    def __init__(self, trained: TrainedModel, config: Config, temperature: float, max_tokens: int | None) -> None:
        self._trained = trained
        self._config = config
        self._max_tokens = max_tokens or config.trl.max_completion_length
        self._sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        self.turns: list[dict[str, Any]] = []

    def answer(self, question: str) -> None:
        model, tokenizer = self._trained.model, self._trained.tokenizer
        asked = {"role": "user", "content": question}
        ids = self._prompt(asked)
        prompt = torch.tensor([ids], device=model.device)
        stop_strings = self._config.trl.generation_kwargs.all_stop_strings
        stops = Sampling(1, self._max_tokens, 0.0, tuple(model.generation_config.eos_token_id), stop_strings)

        def has_ended(sequences: torch.Tensor, *_: Any, **__: Any) -> bool:
            return is_at_stop(sequences[0, len(ids) :].tolist(), stops, tokenizer)

        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=self._max_tokens,
            streamer=_Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            stopping_criteria=[has_ended],
            use_cache=True,
            **self._sampling,
        )[0, len(ids) :].tolist()
        if not is_at_stop(output, stops, tokenizer):
            log.info("(cut off at %d tokens; --max-tokens allows more)", self._max_tokens)
        self.turns += [asked, {"role": "assistant", "content": tokenizer.decode(output, skip_special_tokens=True)}]

    def _prompt(self, asked: dict[str, Any]) -> tuple[int, ...]:
        """Return the prompt's token ids, dropping the oldest turns until an answer fits in the context."""
        trained = self._trained
        while True:
            content = [*trained.preamble, *self.turns, asked] if trained.is_chat else asked["content"]
            ids = prompt_ids(content, "the question", self._config, trained.tokenizer)
            if not trained.context_length or len(ids) + self._max_tokens <= trained.context_length:
                return ids
            if not self.turns or not trained.is_chat:
                raise InputError(
                    f"the prompt's {len(ids)} tokens and {self._max_tokens} for the answer exceed the model's context "
                    f"of {trained.context_length}. Shorten it, or lower --max-tokens."
                )
            log.info("(the context is full, so the oldest turn is forgotten)")
            del self.turns[:2]


def chat(run: TrainedRun, temperature: float, max_tokens: int | None, history: bool | None) -> None:
    """Answer each line of stdin. By default, only a conversation at a terminal remembers its earlier turns."""
    trained = load_trained(run)
    is_interactive = sys.stdin.isatty()
    trained.model.to("cuda" if torch.cuda.is_available() else "cpu")
    conversation = Conversation(trained, run.config, temperature, max_tokens)
    if not trained.is_chat:
        log.info("This run trained on plain text, so each line is continued by itself, without a chat template.")
    if is_interactive:
        log.info("%s forgets the conversation. %s or Ctrl-D leaves.", _NEW, _EXIT)
    for line in _lines(is_interactive):
        if line == _EXIT:
            break
        if line == _NEW or not (is_interactive if history is None else history):
            conversation.turns.clear()
        try:
            if line and line != _NEW:
                conversation.answer(line)
        except (InputError, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            log.info("%s", str(error) or "\n(interrupted)")


def _lines(is_interactive: bool) -> Iterator[str]:
    if not is_interactive:
        yield from (line.decode("utf-8-sig", errors="replace").strip() for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing)
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "").strip()
