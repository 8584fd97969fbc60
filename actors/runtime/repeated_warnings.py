"""Warnings that may come thousands of times in a run."""

import logging

log = logging.getLogger("grpo")

_ALWAYS_SHOWN = 20


def warn_of_occurrence(count: int, message: str) -> None:
    """Show the first occurrences, and then every hundredth. `count` includes this one."""
    if count <= _ALWAYS_SHOWN or count % 100 == 0:
        more = f" That makes {count}; from here, every hundredth is shown." if count >= _ALWAYS_SHOWN else ""
        log.warning("%s.%s", message, more)
