"""The system calls that sandboxed code may not make, as a seccomp filter."""

import errno
import struct

MACHINES = ("x86_64", "aarch64")
_ARCHITECTURES = (0xC000003E, 0xC00000B7)

# Each pair gives a system call's number on each of MACHINES.
_CLONE, _CLONE3 = (56, 220), 435
_DENIED = {
    # A new process would get its own memory cap. RLIMIT_NPROC cannot prevent it, because root is exempt.
    "fork": (57, None),
    "vfork": (58, None),
    # These allocate memory that no cap counts.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # Namespaces do not isolate a VM's host sockets and the user's keyring.
    "socket": (41, 198),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These could take control of the sandbox's init.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # Code that lowers its own priority could make a hang look like a busy machine.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # These expose large parts of the kernel that no solution needs.
    "unshare": (272, 97),
    "setns": (308, 268),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    "syslog": (103, 116),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _ERROR = 0x7FFF0000, 0x00050000
_X32_CALLS, _CLONE_THREAD = 0x40000000, 0x10000


def syscall_filter(machine: str) -> bytes:
    """Build the filter in classic BPF. An instruction is (operation, skip if true, skip if false, operand)."""
    column = MACHINES.index(machine)
    deny, allow = (_RETURN, 0, 0, _ERROR | errno.EPERM), (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[column]), deny]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), deny]
    for numbers in _DENIED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), deny]
    # A filter cannot read the flags of clone3. Told that there is no such call, libc starts its threads with clone.
    program += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _ERROR | errno.ENOSYS)]
    program += [(_IF_EQUAL, 0, 3, _CLONE[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, deny, allow])
