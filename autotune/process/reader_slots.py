"""Frees the slots that ended workers hold in LMDB's table of readers.

The table has 126, and outlives its readers for as long as any process has the database open.
"""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from autotune.platform.mappings import shared_mappings
from autotune.platform.threads import start_quietly

# In a process of its own: closing a second handle would drop the locks of the program's.
_CHECK = """import lmdb, sys
for lock in sys.argv[1:]:
    subdir = lock.endswith("/lock.mdb")
    path = lock.removesuffix("/lock.mdb" if subdir else "-lock")
    lmdb.open(path, subdir=subdir, readonly=True, create=False).reader_check()
"""


@contextmanager
def freeing_reader_slots(pids: Iterable[int]) -> Iterator[None]:
    """Around whatever ends these processes."""
    locks = lock_files(pids)
    try:
        yield
    finally:
        free_reader_slots(locks)


def lock_files(pids: Iterable[int]) -> set[str]:
    paths = (m.path for pid in (pids if _has_lmdb() else ()) for m in shared_mappings(pid))
    return {path for path in paths if path.endswith(("/lock.mdb", "-lock"))}


def free_reader_slots(locks: set[str]) -> None:
    if locks:
        with suppress(OSError), start_quietly([sys.executable, "-c", _CHECK, *locks]) as check:
            with suppress(subprocess.TimeoutExpired):
                check.wait(10)
            check.kill()


@functools.cache
def _has_lmdb() -> bool:
    return "lmdb" in sys.modules or importlib.util.find_spec("lmdb") is not None
