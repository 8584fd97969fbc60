"""Tools that a model can call while it writes a completion. They are plain functions, so TRL takes them too."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from pydantic import Field, PositiveFloat

from ._code.runner import MAX_THREADS, TimeLimiter
from ._code.sandbox import (
    MEMORY_MB,
    MIN_MEMORY_MB,
    OUTPUT_MB,
    NotRunError,
    Sandbox,
    SandboxLimits,
    missing_requirement,
    no_sandbox_error,
)
from ._failure import Unavailable
from ._options import Options

__all__ = ["python", "python_tool"]

_NOTHING_PRINTED = "The code ran and printed nothing."


class _Options(Options):
    total_time_s: PositiveFloat = 10.0
    memory_mb: int = Field(default=MEMORY_MB, ge=MIN_MEMORY_MB)
    output_mb: int = Field(default=OUTPUT_MB, ge=1)
    max_characters: int = Field(default=2000, ge=100)
    unsafe_no_sandbox: bool = False


def python_tool(**options: Any) -> Callable[[str], str]:
    """Return a tool named `python` that runs code in the sandbox of the `code` reward. docs/code.md has the options.

    Whatever the code does is a result. A sandbox that does not start raises an error that stops a run, and the tool's
    attribute `check` finds that out beforehand.
    """
    chosen = _Options.read(options)
    seconds, max_characters = chosen.total_time_s, chosen.max_characters
    limits = SandboxLimits(seconds, seconds, chosen.memory_mb, chosen.output_mb, not chosen.unsafe_no_sandbox)

    # The model reads this docstring.
    def python(code: str) -> str:
        """Run Python code. Each call starts afresh, so variables and files are not kept.

        Args:
            code: The code to run.

        Returns:
            What the code printed, the value of its last expression, and any error.
        """
        if not isinstance(code, str):
            raise TypeError(f"code must be a string, not {type(code).__name__}")
        return _shortened(_run(code, limits), max_characters)

    python.__qualname__ = python.__name__
    python.check = partial(_check, limits)  # type: ignore[attr-defined]
    return python


def _run(code: str, limits: SandboxLimits) -> str:
    with ExitStack() as stack:
        sandbox, limiter = _start(limits, stack), TimeLimiter(limits)
        reply = limiter.run(sandbox, (code,))
        if reply is None and limiter.exhausted:
            ending = f"TimeoutError: the code was stopped after {limits.total_time_s:g} s."
        elif reply is None:
            ending = f"The code was stopped because it started more than {MAX_THREADS} threads."
        else:
            ending = "" if reply == b"" and sandbox.succeeded() else "The Python process crashed."
        parts = [*(stream.decode(errors="replace").rstrip() for stream in sandbox.streams()), ending]
    return "\n".join(filter(None, parts)) or _NOTHING_PRINTED


def _start(limits: SandboxLimits, stack: ExitStack) -> Sandbox:
    """None of the model's code has run yet, so an error here is the machine's."""
    try:
        if limits.sandboxed and (cause := missing_requirement()):
            raise NotRunError(cause)
        sandbox = stack.enter_context(Sandbox("snippet", limits))
        sandbox.wait_until_ready()
    except (NotRunError, OSError) as error:
        if limits.sandboxed:
            raise no_sandbox_error(str(error), "the python tool", "use python_tool(unsafe_no_sandbox=True)") from error
        raise Unavailable(f"the python tool cannot run Python: {error}") from error
    return sandbox


def _shortened(text: str, max_characters: int) -> str:
    """Cut out the middle, because an answer or an error comes last. The note counts towards the size."""
    if len(text) <= max_characters:
        return text
    note = f"\n[The middle of these {len(text)} characters is left out.]\n"
    half = (max_characters - len(note)) // 2
    return text[:half] + note + text[-half:]


def _check(limits: SandboxLimits) -> None:
    try:
        with ExitStack() as stack:
            _start(limits, stack)
    except Unavailable as error:
        raise ValueError(str(error)) from error


python = python_tool()
