"""Unsloth's helpers for a reward that runs the model's code in the script's process. They are no sandbox."""

import __future__

import ast
import functools
import signal
import sys
from collections.abc import Callable
from typing import Any

_AGAIN_S = 0.01  # between interruptions, in case the code catches one


class _Late(BaseException):
    """It is no `Exception`, so that `except Exception` in the timed code lets it pass."""


def check_python_modules(code: str) -> tuple[bool, dict[str, Any]]:
    """Returns whether the code imports only from the standard library, and what it imports."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        problem = f"{type(error).__name__}: {error}"
        return False, {"error": problem, "stdlib": [], "non_stdlib": [], "relative_imports": 0}
    froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [str(node.module) for node in froms if not node.level]
    packages = {name.partition(".")[0] for name in names}
    foreign = sorted(packages - sys.stdlib_module_names)
    relative = sum(node.level > 0 for node in froms)
    return not foreign, {"stdlib": sorted(packages - {*foreign}), "non_stdlib": foreign, "relative_imports": relative}


def create_locked_down_function(function: str) -> Callable[..., Any]:
    """Returns the one function that the source defines. It sees Python's built-ins, but none of the script's names."""
    tree = ast.parse(function)
    match tree.body:
        case [ast.FunctionDef(name=name, args=signature, decorator_list=[])]:
            pass
        case _:
            raise RuntimeError("the source has to be one function without decorators, and nothing else")
    for default in filter(None, [*signature.defaults, *signature.kw_defaults]):
        try:
            ast.literal_eval(default)
        except ValueError:  # Any other default would run now, outside a time limit.
            raise RuntimeError("the function's default values have to be literals") from None
    names: dict[str, Any] = {}
    exec(compile(tree, "<completion>", "exec", __future__.annotations.compiler_flag), names)
    return names[name]


def execute_with_time_limit(seconds: float) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that makes a function raise TimeoutError when it is late. It needs the main thread."""
    if not seconds > 0:
        raise ValueError(f"seconds should be above 0, not {seconds!r}")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*arguments: Any, **options: Any) -> Any:
            is_late = False

            def interrupt(number: int, frame: Any) -> None:
                nonlocal is_late
                is_late = True
                if frame.f_globals is not globals():  # The timer must always get switched off below.
                    raise _Late

            handler = signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN_S)
            try:
                result = function(*arguments, **options)
            except _Late:
                pass
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, handler)
            if is_late:
                raise TimeoutError(f"{getattr(function, '__name__', 'the call')} took more than {seconds:g} s")
            return result

        return timed

    return decorate
