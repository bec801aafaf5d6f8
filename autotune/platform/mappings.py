"""Copies of the writable memory that a process shares with others, for its forks to use instead.

That memory holds shared counters, tensors, locks and mapped files. Linux only.
"""

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from autotune.platform import files, procfs
from autotune.platform.signal_errors import suppress
from autotune.schema.units import MIB

SMALL = 16 * MIB  # a larger mapping of a file is copied page by page, as a fork writes to it
MAX_COPIED = 512 * MIB  # in all; what is left of memory with no file becomes read-only
MAX_OWN_FILES = 64
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MEMORY = ("/dev/shm/", "/memfd:", "/dev/zero", "/SYSV")


class Mapping(NamedTuple):
    start: int
    length: int
    offset: int
    inode: int
    path: str


def shared_mappings(pid: int | str = "self") -> list[Mapping]:
    """The writable ones, apart from those of devices."""
    found = []
    with suppress(OSError):
        text = procfs.memory_map(pid)
        for line in (line for line in text.splitlines() if b" rw-s " in line):
            addresses, _, offset, _, inode, *name = os.fsdecode(line).split(maxsplit=5)
            start, end = (int(address, 16) for address in addresses.split("-"))
            path = "".join(name)
            if path.startswith(_MEMORY) or (path.startswith("/") and not path.startswith("/dev/")):
                found.append(Mapping(start, end - start, int(offset, 16), int(inode), path))
    return found


def inodes_mapped_for_writing(by_other_ranks: bool) -> frozenset[int]:
    """By this process or, as it may be a worker, by those that started it. Other ranks are children
    of one of those."""
    pids = [os.getpid(), os.getppid()]
    with suppress(psutil.Error):
        pids.append(psutil.Process(pids[-1]).ppid())
    for parent in pids[1:] if by_other_ranks else ():
        pids += procfs.children_of(parent)
    return frozenset(mapping.inode for pid in set(pids) for mapping in shared_mappings(pid))


def _inherited_mappings() -> list[Mapping]:
    """The program's own that a fork gets. It gets no pinned memory, however much there is."""
    mappings = [m for m in shared_mappings() if files.OWN_PREFIX not in m.path[:24]]
    anonymous = {m.start for m in mappings if m.path.startswith("/dev/zero")}
    if sum(m.length for m in mappings if m.start in anonymous) <= SMALL:
        return mappings  # cheaper to copy than to ask about
    absent, start = set(), 0
    for line in Path("/proc/self/smaps").read_bytes().splitlines():
        if b" rw-s " in line:
            start = int(line.partition(b"-")[0], 16)
        elif start and line.startswith(b"VmFlags:"):
            absent |= {start} if b"dc" in line.split() else set()
            start = 0
    return [mapping for mapping in mappings if mapping.start not in absent]


class MappingCopies:
    """Make it before the fork, and call `install` in the fork. All forks share the copies, so a
    lock among a trial's workers still works."""

    def __init__(self) -> None:
        self._copies: list[tuple[Mapping, int, int]] = []  # with a descriptor and an offset
        self._left: list[Mapping] = []
        self._files: list[int] = []  # the first holds all that no descriptor refers to
        mappings, room, packed = _inherited_mappings(), MAX_COPIED, 0
        self._descriptors = _descriptors_by_inode() if mappings else {}
        for mapping in sorted(mappings, key=lambda mapping: mapping.length):
            if mapping.length > room or (mapping.length > SMALL and self._file_of(mapping)):
                self._left.append(mapping)
                continue
            self._files += [] if self._files else [self._new_file()]
            file, offset, room = self._files[0], packed, room - mapping.length
            if self._can_be_handed_on(mapping):
                file, offset = self._new_file(), 0
                self._files.append(file)
            else:
                packed += mapping.length
            os.ftruncate(file, offset + mapping.length)
            with suppress(OSError):  # unlike a plain copy, this survives a file that has shrunk
                os.pwrite(
                    file, (ctypes.c_char * mapping.length).from_address(mapping.start), offset
                )
            self._copies.append((mapping, file, offset))

    def _new_file(self) -> int:
        descriptor = files.memory_file("copy")
        weakref.finalize(self, files.close_in, os.getpid(), descriptor)
        return descriptor

    def _can_be_handed_on(self, mapping: Mapping) -> bool:
        """A spawned worker is sent the descriptor, which must then lead to the copy."""
        is_open = mapping.inode in self._descriptors and mapping.path.startswith(_MEMORY)
        return is_open and not mapping.offset and len(self._files) < MAX_OWN_FILES

    def _file_of(self, mapping: Mapping) -> str | None:
        if mapping.inode in self._descriptors:
            return procfs.descriptor_path(self._descriptors[mapping.inode][0])
        return mapping.path if os.path.isfile(mapping.path) else None

    def install(self) -> None:
        present = set(shared_mappings()) if self._copies or self._left else set()
        # Anew: another thread may have closed one before the fork, and its number gone to a pipe.
        self._descriptors = _descriptors_by_inode() if present else {}
        for mapping, file, offset in self._copies:
            if mapping in present:
                _map(mapping, mmap.MAP_SHARED, file, offset)
                for descriptor in self._descriptors.get(mapping.inode, ()):
                    if file != self._files[0]:
                        os.dup2(file, descriptor, os.get_inheritable(descriptor))
        for mapping in present.intersection(self._left):
            if path := self._file_of(mapping):
                with open(path, "rb") as original:
                    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
                    _map(mapping, flags, original.fileno(), mapping.offset)
            else:
                _libc().mprotect(mapping.start, mapping.length, mmap.PROT_READ)


def _descriptors_by_inode() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for descriptor in procfs.open_descriptors():
        with suppress(OSError):
            if procfs.target_of(descriptor).startswith("/"):
                found.setdefault(os.fstat(descriptor).st_ino, []).append(descriptor)
    return found


def _map(mapping: Mapping, flags: int, file: int, offset: int) -> None:
    """In place of what is at its address. Python's `mmap` cannot choose one."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(mapping.start, mapping.length, access, flags | _MAP_FIXED, file, offset)
    if address != mapping.start:
        raise OSError(ctypes.get_errno(), f"cannot give a trial its own copy of {mapping.path}")


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    place: list[Any] = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.mmap.argtypes = [*place, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype, libc.mprotect.argtypes = ctypes.c_void_p, place
    return libc
