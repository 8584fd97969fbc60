"""Showing text that comes from models, rewards and data."""


def printable(text: str, keep: str = "\n") -> str:
    """Characters that could steer a terminal, or reorder the text around them, are spelled out."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    """Without its middle, because a question or an answer tends to come last."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-(most // 2) :]}"
