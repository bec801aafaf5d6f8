"""Tells whether a file has changed, appeared or gone."""

from __future__ import annotations

import os
import time
from os import stat  # `os.stat` itself is replaced during reads
from stat import S_ISREG

from autotune.machine.ranks import number_in_environment, process_group
from autotune.platform.mappings import inodes_mapped_for_writing
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress

TICK_NS = 12_000_000  # within which a second write may leave a file's times as they were
COARSE_TICK_NS = 2_000_000_000  # on a file system that counts whole seconds

Signature = tuple[int, ...]  # empty for a file that is not there
UNTRUSTED: Signature = (0, 0, 0, 0, 0)  # equals that of no file


def signature_of(path: str | os.PathLike[str]) -> Signature:
    try:
        status = stat(path)
    except (OSError, ValueError):
        raise_if_from_a_handler()
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev


def is_a_file(path: str) -> bool:
    """A trace would take `os.path.isfile` for the read's own question."""
    with suppress(OSError, ValueError):
        return S_ISREG(stat(path).st_mode)
    return False


def settled_signature_of(path: str | os.PathLike[str], waits: bool) -> Signature:
    """One that any later write will change, or else `UNTRUSTED`. For a file that is too new, that
    means waiting."""
    signature = signature_of(path)
    if signature:
        changed = max(signature[1:3]) if signature[1] <= time.time_ns() else signature[2]
        tick = TICK_NS if changed % 10**9 else COARSE_TICK_NS
        if 0 < (left := changed + tick - time.time_ns()) <= 2 * tick:
            if not waits:
                return UNTRUSTED
            time.sleep(left / 1e9)
        if _mapped.holds(signature[3], changed + tick):
            return UNTRUSTED
    return signature


class _MappedFiles:
    """Those that the program writes through memory. Only the first write to a page changes a
    file's times, so one look serves for all files that were last changed before it."""

    _looked, _inodes = 0, frozenset[int]()

    def holds(self, inode: int, changed: int) -> bool:
        if self._looked < changed <= time.time_ns() or not self._looked:
            has_ranks = bool(process_group()) or (number_in_environment("WORLD_SIZE") or 1) > 1
            self._looked, self._inodes = time.time_ns(), inodes_mapped_for_writing(has_ranks)
        return inode in self._inodes


_mapped = _MappedFiles()
