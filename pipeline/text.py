"""Showing text that comes from models, rewards and data."""

_HARMLESS = "\u00a0\u2009\u202f\u3000\u200c\u200d"  # spaces and joiners that ordinary writing needs


def printable(text: str, keep: str = "\n") -> str:
    """Characters that could steer a terminal, or reorder the text around them, are spelled out."""
    return "".join(c if c.isprintable() or c in keep or c in _HARMLESS else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    """Without its middle, because a question or an answer tends to come last."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-(most // 2) :]}"
