"""Stand-ins for the sockets and pipes that a fork inherits.

The fork then neither takes what was meant for its parent nor holds a pipe open, and the parent
learns whether it tried to use one.
"""

import os
import select
import socket
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from autotune.platform.files import close_in
from autotune.platform.procfs import open_descriptors, status_flags

Use = Literal["connection", "pipe", "log"]  # a pipe is read; a log is a pipe that is written
_CHUNK = 2**16


class StandIns:
    """Make it before the fork, and call `install` in the fork.

    With `look_alive`, a connection seems idle until it is written to and `used` is called.
    Otherwise it seems closed by its peer, and a library that can will open another.
    """

    def __init__(self, look_alive: bool) -> None:
        self._inherited = inherited_channels()
        self._used: set[Use] = set()
        self._ends: dict[Use, int] = {}
        if not self._inherited:
            return
        near, far = (end.detach() for end in socket.socketpair())
        source, feeder = os.pipe()
        drain, sink = os.pipe()
        os.write(feeder, b"\0")  # gone once anybody has read
        os.close(feeder)
        self._ends = {"connection": near, "pipe": source, "log": sink}
        self._far, self._source, self._drain = far, source, drain
        self._poll = select.poll()
        for descriptor in (far, source, drain):
            self._poll.register(descriptor, select.POLLIN)
        if not look_alive:
            self._hang_up()
        weakref.finalize(self, close_in, os.getpid(), near, far, source, drain, sink)

    def _hang_up(self) -> None:
        with socket.socket(fileno=os.dup(self._far)) as far:
            far.shutdown(socket.SHUT_WR)

    def install(self) -> None:
        for descriptor, (inode, use) in self._inherited.items():
            with suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    os.dup2(self._ends[use], descriptor, os.get_inheritable(descriptor))

    def used(self) -> set[Use]:
        """In the parent. Call it often: a fork that writes waits until it is called."""
        if not self._inherited:
            return self._used
        readable = {descriptor for descriptor, event in self._poll.poll(0) if event & select.POLLIN}
        if self._source not in readable:
            self._used.add("pipe")
        if self._drain in readable:
            os.read(self._drain, _CHUNK)
            self._used.add("log")
        if self._far in readable and os.read(self._far, _CHUNK):
            self._hang_up()
            self._used.add("connection")
        return self._used


def inherited_channels() -> dict[int, tuple[int, Use]]:
    """The inode and the kind of each socket and pipe that a fork must not share."""
    channels: dict[int, tuple[int, Use]] = {}
    shareable = _shareable_inodes()
    for descriptor in open_descriptors():
        with suppress(OSError):
            status = os.fstat(descriptor)
            if status.st_ino in shareable:
                continue
            if stat.S_ISFIFO(status.st_mode):
                is_read = status_flags(descriptor) & os.O_ACCMODE != os.O_WRONLY
                channels[descriptor] = (status.st_ino, "pipe" if is_read else "log")
            elif stat.S_ISSOCK(status.st_mode) and _is_conversation(descriptor):
                channels[descriptor] = (status.st_ino, "connection")
    return channels


def _shareable_inodes() -> set[int]:
    """Copies of stdout and stderr, and the pipe to Python's tracker of shared memory."""
    tracker = getattr(
        sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None
    )
    return inodes_of(1, 2, getattr(tracker, "_fd", None) or 1)


def inodes_of(*descriptors: int) -> set[int]:
    inodes = set()
    for descriptor in descriptors:
        with suppress(OSError):
            inodes.add(os.fstat(descriptor).st_ino)
    return inodes


def _is_conversation(descriptor: int) -> bool:
    """Datagrams need no reply, and torch means its shared-memory manager to be shared."""
    with _socket_of(descriptor) as peer:
        with suppress(OSError):  # not connected
            if "torch-shm-dir" in str(peer.getpeername()):
                return False
        return peer.type != socket.SOCK_DGRAM


def is_listening(descriptor: int) -> bool:
    with _socket_of(descriptor) as own:
        return bool(own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


@contextmanager
def _socket_of(descriptor: int) -> Iterator[socket.socket]:
    blocks = os.get_blocking(descriptor)
    wrapper = socket.socket(fileno=descriptor)
    try:
        yield wrapper
    finally:
        wrapper.detach()
        if socket.getdefaulttimeout() is not None:  # the wrapper has made it non-blocking
            os.set_blocking(descriptor, blocks)
