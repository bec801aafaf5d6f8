"""What this system can do. Read these as `system.NAME`, so that a test can pose as another."""

import functools
import itertools
import os
import platform
import sys

import psutil

from autotune.platform.signal_errors import suppress

FORKS = sys.platform == "linux"  # macOS has the call, but its libraries do not survive it
HAS_PROCFS = sys.platform == "linux"
HAS_SIGNALS = sys.platform != "win32"  # with sessions and process groups
FORK_SERVER_IMPORTS_THE_SCRIPT = sys.version_info >= (3, 14, 1) and HAS_SIGNALS
NEEDS_LINUX = "it needs Linux, where processes can share a file that has no name"


def allowed_cores() -> frozenset[int]:
    """That this process may run on. Empty where the system does not say."""
    return frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else ())


def open_handles() -> int:
    process = psutil.Process()
    if sys.platform == "win32":
        return process.num_handles()
    return process.num_fds()


def unused_descriptors() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if allowed == resource.RLIM_INFINITY else allowed - open_handles()


def can_spare(descriptors: int) -> bool:
    """Whether the program keeps most of what `ulimit -n` leaves it."""
    unused = unused_descriptors()
    return unused is None or 3 * descriptors <= unused


def limits_addresses() -> bool:
    """As with `ulimit -v`. What a large mapping takes then, the program may lack."""
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def allow_new_descriptors(is_allowed: bool) -> None:
    """While they are not, every attempt to open a file or a socket fails. For a fork."""
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most if is_allowed else 0, most))


def name() -> str:
    """Equal where the same compiled code runs."""
    return f"{sys.platform}-{platform.machine()}"


@functools.cache
def has_avx2() -> bool:
    with suppress(OSError), open("/proc/cpuinfo") as info:
        return any(" avx2" in line for line in itertools.islice(info, 40))
    return False


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
