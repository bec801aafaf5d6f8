"""The regular files that a fork inherits, whose positions it would share with its parent."""

import os
import socket
import stat
from contextlib import suppress
from typing import NamedTuple

from autotune.platform import procfs
from autotune.platform.files import memory_file
from autotune.platform.procfs import open_descriptors, status_flags
from autotune.process.stand_ins import inodes_of, is_listening


class OpenFile(NamedTuple):
    descriptor: int
    path: str  # a closed file's descriptor goes to the next
    is_read: bool  # else it is a log


def open_files() -> list[OpenFile]:
    files, outputs = [], inodes_of(1, 2)
    for descriptor in open_descriptors():
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                path, flags = procfs.target_of(descriptor), status_flags(descriptor)
                is_read = flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_APPEND
                is_read = is_read and status.st_ino not in outputs  # where output is captured
                is_named_memory = path.startswith("/dev/shm/") and not path.endswith("(deleted)")
                if is_named_memory or not path.startswith((*procfs.KERNEL_FILES, "/memfd:")):
                    files.append(OpenFile(descriptor, path, is_read))
    return files


def positions_in(files: list[OpenFile]) -> dict[OpenFile, int]:
    """Of those that are being read."""
    positions = {}
    for file in files:
        with suppress(OSError):
            if file.is_read:
                positions[file] = os.lseek(file.descriptor, 0, os.SEEK_CUR)
    return positions


def take_own_positions(files: list[OpenFile]) -> None:
    """In a fork: open each file that is being read again, at the same position."""
    for file, position in positions_in(files).items():
        _open_again(file.descriptor, position)


def _open_again(descriptor: int, position: int, more_flags: int = 0) -> None:
    with suppress(OSError):
        flags = status_flags(descriptor) & ~(os.O_NOFOLLOW | os.O_TMPFILE) | more_flags
        own = os.open(procfs.descriptor_path(descriptor), flags)
        os.lseek(own, position, os.SEEK_SET)
        _move(own, descriptor)


def release_locks_and_ports() -> None:
    """In a fork that may outlive a pass. They would stay taken once the program closed them."""
    for descriptor in open_descriptors():
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISREG(mode) and procfs.holds_an_inherited_lock(descriptor):
                is_log = status_flags(descriptor) & os.O_ACCMODE == os.O_WRONLY
                _open_again(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR), os.O_APPEND * is_log)
            elif stat.S_ISSOCK(mode) and is_listening(descriptor):
                _move(socket.socket(socket.AF_UNIX).detach(), descriptor)


def discard_logs(files: list[OpenFile]) -> None:
    """In a fork: what it writes to them goes nowhere."""
    for file in files:
        with suppress(OSError):
            if status_flags(file.descriptor) & os.O_ACCMODE == os.O_WRONLY:
                _move(memory_file("log"), file.descriptor)


def _move(new: int, descriptor: int) -> None:
    os.dup2(new, descriptor, os.get_inheritable(descriptor))
    os.close(new)
