"""The sandbox's entry point. It applies its limits, reports that it is ready, and runs its job.

Jobs come from the reward, which is trusted, so they are marshalled. Only single bytes are sent back.
"""

import marshal
import os
import resource
import site
import sys
from importlib import import_module

READY, PASSED, FAILED, LOST = b"R", b"P", b"F", b"L"


def main() -> None:
    control = int(sys.argv.pop())
    # This process stays behind as the sandbox's init. It runs no foreign code, so nothing can cancel the signal that
    # kills it when the worker dies. The kernel then ends the rest of the sandbox.
    if child := os.fork():
        os._exit(1 if os.waitpid(child, 0)[1] else 0)

    with open(control, "rb", closefd=False) as control_stream:
        role, limits, syscall_filter, packages = marshal.load(control_stream)
        run = import_module(f".{role}", __package__).run
        sys.path[:1] = []
        sys.path += packages
        sys.set_int_max_str_digits(0)
        site.setquit()
        _limit(limits)
        if syscall_filter:
            _filter_syscalls(syscall_filter)
        os.write(control, READY)
        run(control_stream, *marshal.load(control_stream))


def _limit(limits: dict[str, int]) -> None:
    for name, value in limits.items():
        kind = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(kind)[1]
        try:
            resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)
        except (ValueError, OSError):
            if sys.platform == "linux":  # macOS cannot cap memory.
                raise


def _filter_syscalls(instructions: bytes) -> None:
    import ctypes

    class Program(ctypes.Structure):
        _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))

    set_seccomp, filter_mode = 22, ctypes.c_ulong(2)
    program = Program(len(instructions) // 8, instructions)
    if ctypes.CDLL(None, use_errno=True).prctl(set_seccomp, filter_mode, ctypes.byref(program)):
        raise OSError(ctypes.get_errno(), "the kernel refused a seccomp filter")
