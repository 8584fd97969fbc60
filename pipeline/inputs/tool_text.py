"""Turns what tools and environments write into token ids. Their text stays text, even if it spells a control token."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from actors.environments.calls import Outcome
from actors.errors import RunError, summary
from pipeline.data.messages import Messages

_BREAK = "\ufdd0"  # Unicode keeps this character for a program's own use
_MARKUP = re.compile(r"<.+>|\[.+\]")  # such as Qwen's <tool_call>, which its tokenizer does not call special
_SURROGATE_OR_BREAK = re.compile(f"[\ud800-\udfff{_BREAK}]")


class ToolText:
    """Each control token in outside text gets a break after its first character, and no token may span a break.

    Text without control tokens is tokenised together with the template's text around it, exactly as TRL does.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # a fast tokenizer must not be used by two threads at once
        added = tokenizer.added_tokens_decoder.values()
        control = {token.content for token in added if token.special or _MARKUP.fullmatch(token.content)}
        self._control = {token for token in (*control, *tokenizer.all_special_tokens) if len(token) > 1}
        self._lengths = sorted({len(token) for token in self._control})
        self._first_characters = re.compile("|".join(re.escape(first) for first in {t[0] for t in self._control}))
        self._longest_token = max(map(len, tokenizer.get_vocab()))

    def prompt_ids(
        self, messages: Messages, observation: str, options: Mapping[str, Any], most: int
    ) -> list[int] | None:
        """The prompt whose last message ends with the observation, or None if that is over `most` tokens."""
        if self._cannot_fit(observation, most):
            return None
        messages = with_observation(messages, self.as_text(observation))
        ids = self.conversation_ids(messages, options)
        return ids if len(ids) <= most else None

    def result_ids(
        self, results: Messages, options: Mapping[str, Any], stop_ids: Sequence[int], most: int
    ) -> list[int] | None:
        """What stands between the end of a turn and the start of the next, or None if that is over `most` tokens."""
        if any(self._cannot_fit(result["content"], most) for result in results):
            return None
        results = self.with_results_as_text(results)
        call = {"type": "function", "function": {"name": results[0]["name"], "arguments": {}}}
        before: Messages = [{"role": "user", "content": "dummy"}]
        before.append({"role": "assistant", "content": "", "tool_calls": [call]})
        options = {name: value for name, value in options.items() if name != "tools"}
        prefix = self._encode(self._render(before, options, add_generation_prompt=False))
        whole = self._encode(self._render([*before, *results], options, add_generation_prompt=True))
        while not self._tokenizer.decode(prefix[-1:]).strip():  # the model stops before the white space after its turn
            prefix.pop()
        if whole[: len(prefix)] != prefix:
            raise RunError(
                "the chat template changes an earlier turn when a tool's result is added. Set tokenizer.chat_template "
                "to one that only appends."
            )
        ids = whole[len(prefix) :]
        ids = ids[1:] if ids[0] in stop_ids else ids  # GLM opens a result with the token that the model stops on
        return ids if len(ids) <= most else None

    def conversation_ids(self, messages: Messages, options: Mapping[str, Any]) -> list[int]:
        """The prompt for the model's next turn. Outside text in the messages must have been through `as_text`."""
        return self._encode(self._render(messages, options, add_generation_prompt=True))

    def written_ids(
        self, prompt: Messages, completion: Messages, options: Mapping[str, Any]
    ) -> tuple[list[int], list[int]]:
        """The ids of a prompt and of a completion that was not sampled, as the template writes them."""
        messages = [*prompt, *self.with_results_as_text(completion)]
        whole = self._encode(self._render(messages, options, add_generation_prompt=False))
        # A prompt may open the reasoning, which a finished turn does not have.
        start = len(os.path.commonprefix([self.conversation_ids(prompt, options), whole]))  # noqa: RUF071
        while len(whole) > start and not self._tokenizer.decode(whole[-1:]).strip():
            whole.pop()
        return whole[:start], whole[start:]

    def with_results_as_text(self, messages: Messages) -> Messages:
        return [
            message | {key: self.as_text(str(message[key])) for key in message.keys() & {"name", "content"}}
            if message["role"] == "tool"
            else message
            for message in messages
        ]

    def _cannot_fit(self, text: str, most: int) -> bool:
        """Tokenising megabytes only to find that out would hold up every other episode."""
        return len(text.strip()) > most * self._longest_token

    def as_text(self, text: str) -> str:
        """Add the breaks. Only this class can tokenise the result, and it must not get them twice."""

        def broken(found: re.Match[str]) -> str:
            start = found.start()
            is_control = any(found.string[start : start + length] in self._control for length in self._lengths)
            return found[0] + _BREAK * is_control

        return self._first_characters.sub(broken, _SURROGATE_OR_BREAK.sub("\ufffd", text))

    def _render(self, messages: Messages, options: Mapping[str, Any], add_generation_prompt: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=add_generation_prompt, tokenize=False, **options
                )
            )
        except Exception as error:
            raise TemplateRefusalError(f"the chat template refuses it ({summary(error)})") from None

    def _encode(self, text: str) -> list[int]:
        """A later piece follows a token that is then dropped, or some tokenizers would put a space before it."""
        first, *later = text.split(_BREAK)
        pieces = [first, *(self._tokenizer.eos_token + piece for piece in later)]
        ids, *others = self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [*ids, *(token for piece in others for token in piece[1:])]


class TemplateRefusalError(Exception):
    """The template has raised on one episode's text, which says nothing of other episodes."""


def result_messages(names: Sequence[str], outcomes: Sequence[Outcome]) -> Messages:
    """The answers to one turn's calls. As in TRL, the results of async tools come last."""
    for name, outcome in zip(names, outcomes, strict=True):
        outcome.raise_if_it_stops_the_run(f"the tool {name!r}")
    in_order = sorted(zip(names, outcomes, strict=True), key=lambda pair: pair[1].was_async)
    return [result_message(name, outcome) for name, outcome in in_order]


def result_message(name: str, outcome: Outcome) -> dict[str, Any]:
    """The message that answers a call. An error reads as it does in TRL."""
    content = outcome.value if outcome.error is None else str({"error": outcome.error})
    return {"role": "tool", "name": name, "content": content}


def with_observation(messages: Messages, observation: str) -> Messages:
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + observation}]
