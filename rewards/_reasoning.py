"""Finding the reasoning section, which a chat template may have opened and a response parser may have removed."""

import re
from collections.abc import Collection, Sequence

from ._text import Completion, is_episode, text_of

Prompts = Sequence[Completion] | None
PromptTexts = Sequence[str | None] | None


def opened_by_prompts(
    marker: str, count: int, prompts: Prompts, prompt_texts: PromptTexts, known: bool | None = None
) -> list[bool | None]:
    """Return for each completion whether its prompt ends with `marker`, or None if that is unknown."""
    if known is not None:
        return [known] * count
    texts = prompt_texts or [None] * count
    endings = (texts[i] or _ending(prompts[i] if prompts else None) for i in range(count))
    return [None if ending is None else ending.rstrip().endswith(marker.strip()) for ending in endings]


def final_turns_opened(
    marker: str,
    completions: Sequence[Completion],
    prompts: Prompts,
    prompt_texts: PromptTexts,
    known: bool | None = None,
) -> list[bool | None]:
    """Like `opened_by_prompts`, for each completion's last turn. A prompt tells only how the first turn begins."""
    opened = opened_by_prompts(marker, len(completions), prompts, prompt_texts, known)
    return [known if is_episode(each) else first for each, first in zip(completions, opened, strict=True)]


def _ending(prompt: Completion | None) -> str | None:
    if prompt is None or isinstance(prompt, str):
        return prompt
    # A template ends a chat in its own way, unless the model is to continue the last message.
    return text_of(prompt[-1:]) if prompt and prompt[-1].get("role") == "assistant" else None


def parsed_reasoning(completion: Completion) -> str:
    """Return the reasoning that a tokenizer's response parser moved out of the content."""
    messages = () if isinstance(completion, str) else completion
    return "".join(message.get("reasoning_content") or message.get("thinking") or "" for message in messages)


def as_written(completion: Completion, tag: str = "think") -> str:
    """Return the text with any parsed reasoning put back in `tag`."""
    text, reasoning = text_of(completion), parsed_reasoning(completion)
    if not reasoning:
        return text
    # The parser treats a section that was cut off like a closed one. Only text after it shows that it was closed.
    return f"<{tag}>{reasoning}</{tag}>{text}" if text else f"<{tag}>{reasoning}"


def with_opening(text: str, tag: str, opened: bool | None) -> str:
    """Prepend the opening tag that the template wrote, provided that the model closed the section."""
    before, closed, _ = text.partition(f"</{tag}>")
    if opened is None:
        opened = tag == "think" and f"<{tag}>" not in before
    return f"<{tag}>{text}" if opened and closed and not before.lstrip().startswith(f"<{tag}>") else text


def outside_reasoning(text: str, tags: Collection[str], opened: bool = False) -> tuple[str, str]:
    """Return the text outside all reasoning sections, and the text of a last section that was never closed."""
    kept: list[str] = []
    start, inside, first = 0, opened, True
    for match in re.finditer(f"<(/?)(?:{'|'.join(map(re.escape, tags))})>", text):
        if match[1]:
            if not (inside or first):  # A closing tag that comes first ends a section that the template opened.
                kept.append(text[start : match.start()])
            start, inside = match.end(), False
        elif not inside:
            kept.append(text[start : match.start()])
            start, inside = match.end(), True
        first = False
    return ("\n".join(kept), text[start:]) if inside else ("\n".join([*kept, text[start:]]), "")
