"""What Linux tells of processes. Elsewhere each answer is empty."""

import os
import platform
import threading
from collections.abc import Callable
from pathlib import Path

from autotune.platform import system
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress

KERNEL_FILES = ("/proc/", "/sys/", "/dev/")  # the start of a path that holds no data of the user's
_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}.get(platform.machine())
_PRIVATE = 128  # no other process can end the wait


def descriptor_path(descriptor: int, pid: int | str = "self") -> str:
    """Opening it opens the same file anew, even one with no name."""
    return f"/proc/{pid}/fd/{descriptor}"


def open_descriptors(pid: int | str = "self") -> list[int]:
    """Apart from the three standard ones."""
    with suppress(OSError):
        names = os.listdir(f"/proc/{pid}/fd") if system.HAS_PROCFS else ()
        return [descriptor for descriptor in map(int, names) if descriptor > 2]
    return []


def target_of(descriptor: int, pid: int | str = "self") -> str:
    """A path, or a word such as `socket:[7]`. Empty once it is closed."""
    with suppress(OSError):
        return os.readlink(descriptor_path(descriptor, pid))
    return ""


def is_open_to_this_user(pid: int | str = "self") -> bool:
    """Whether this user's other processes can open its descriptors."""
    with suppress(OSError):
        return system.HAS_PROCFS and os.stat(f"/proc/{pid}/fd").st_uid == os.geteuid()
    return False


def status_flags(descriptor: int) -> int:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def holds_an_inherited_lock(descriptor: int) -> bool:
    """One that lasts until every process has closed the file."""
    lines = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
    locks = (line.split() for line in lines if line.startswith("lock:"))
    return any(words[2] in ("FLOCK", "OFDLCK") and words[5] != str(os.getpid()) for words in locks)


def thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def is_a_fork() -> bool:
    """Whether this process has run no program of its own since it was forked."""
    with suppress(OSError), open("/proc/self/stat", "rb") as status:
        return bool(int(status.read().rpartition(b")")[2].split()[6]) & 0x40)  # PF_FORKNOEXEC
    return False


def memory_totals(pid: int) -> dict[str, int]:
    """In KiB, by the kernel's names."""
    if not system.HAS_PROCFS:
        return {}
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
        return {line.split(":")[0]: int(line.split()[1]) for line in lines}
    return {}


def ticks_if_all_threads_wait(pid: int) -> int | None:
    """Its CPU time, if each of its threads waits for another of them."""
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            call = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
            if call[0] != _FUTEX or not int(call[2], 16) & _PRIVATE:
                return None
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:13]))
    except (OSError, IndexError):
        raise_if_from_a_handler()
        return None


def children_of(pid: int) -> list[int]:
    """Empty where the kernel does not say."""
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(threads := f"/proc/{pid}/task"):
            with suppress(OSError), open(f"{threads}/{thread}/children", "rb") as file:
                children += map(int, file.read().split())
    return children


def run_queue_clock() -> Callable[[], float]:
    """Seconds that this thread has waited for a core. Always 0 where the kernel does not say."""
    if (stats := _open_for_this_thread("schedstat")) < 0:
        return float
    return lambda: int(os.pread(stats, 96, 0).split()[1]) / 1e9


def run_queue_seconds() -> float:
    """One reading of that clock."""
    with suppress(OSError), open("/proc/thread-self/schedstat", "rb") as stats:
        return int(stats.read().split()[1]) / 1e9
    return 0.0


def _open_for_this_thread(name: str) -> int:
    with suppress(OSError):
        return os.open(f"/proc/thread-self/{name}", os.O_RDONLY) if system.HAS_PROCFS else -1
    return -1


class _ThreadCounter:
    def __init__(self) -> None:
        self.pid, self.own_bytes, self.descriptor = os.getpid(), 0, _open_for_this_thread("io")

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


_thread = threading.local()


def bytes_read() -> int:
    """By this thread, from files and pipes. Always 0 where the kernel does not say."""
    counter = getattr(_thread, "counter", None)
    if counter is None or counter.pid != os.getpid():
        counter = _thread.counter = _ThreadCounter()
    if counter.descriptor < 0:
        return 0
    text = os.pread(counter.descriptor, 256, 0)
    count = int(text.split(maxsplit=2)[1]) - counter.own_bytes
    counter.own_bytes += len(text)
    return count


def memory_map(pid: int | str) -> bytes:
    """Reading it does not count in `bytes_read`."""
    before, text = bytes_read(), b""
    with suppress(OSError):
        text = Path(f"/proc/{pid}/maps").read_bytes() if system.HAS_PROCFS else b""
    leave_out(bytes_read() - before)
    return text


def leave_out(count: int) -> None:
    """Bytes that this thread has read for this package, from `bytes_read`."""
    if counter := getattr(_thread, "counter", None):
        counter.own_bytes += count


def give_the_session_this_niceness() -> None:
    """Linux may share the cores among sessions first, whatever their processes' niceness."""
    if niceness := os.nice(0):
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(niceness))
