"""Hears of the files and connections that this process opens, and of the files that it changes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal

from autotune.loaders.patches import (
    Patch,
    Slot,
    calls_to,
    library_slot,
    original_of,
    patch_for_good,
)
from autotune.platform import procfs
from autotune.platform.signal_errors import suppress
from autotune.state import libraries

# "append" leaves no half-written file behind. "read" and "ask" come before the call.
Event = Literal["read", "ask", "write", "append", "network", "import"]
Listener = Callable[[Event, str], None]

_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS: dict[str, Event] = {
    **dict.fromkeys(("os.listdir", "os.scandir"), "ask"),
    **dict.fromkeys(("os.remove", "os.truncate", "os.rmdir"), "write"),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink", "os.mkdir"), "append"),
    **dict.fromkeys(("socket.connect", "socket.sendto", "http.client.send"), "network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), "network"),
    **dict.fromkeys(("open", "sqlite3.connect"), "read"),
    **dict.fromkeys(("import", "tempfile.mkstemp", "tempfile.mkdtemp"), "import"),
}
_NOT_DATA = (".py", ".pyc", ".lock", "-lock", "lock.mdb", "-shm")
_CACHES = tuple(f"{os.sep}{name}{os.sep}" for name in ("__pycache__", ".cache"))  # of libraries

_OUR_FOLDERS = tuple(filter(None, [os.environ.get("AUTOTUNE_RUN")]))  # for the reports
_listeners: list[Listener] = []
_temporary: dict[str, None] = {}  # what `tempfile` has made while somebody listened
changes = 0  # of files, by this process, since `count_changes`


@functools.cache
def count_changes() -> None:
    """Python's audit hook cannot be removed again."""
    sys.addaudithook(_audit)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if listener in _listeners:
        yield
        return
    listen_for_good(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def listen_for_good(listener: Listener) -> None:
    count_changes()
    _listeners.append(listener)


def _audit(name: str, arguments: tuple[Any, ...]) -> None:
    if (event := _EVENTS.get(name)) is None:
        return
    if name == "open" and arguments[2] & _WRITING:
        event = "append" if arguments[2] & os.O_APPEND else "write"
    if not _listeners and event not in ("write", "append"):
        return
    global changes
    is_change = name == "os.rename" or (event == "write" and is_data(str(arguments[0])))
    changes += is_change and not str(arguments[0]).startswith(_OUR_FOLDERS)
    caller = sys._getframe().f_back
    if caller and caller.f_code.co_filename.startswith("<frozen importlib"):
        event = "import"
    if name.startswith("tempfile."):
        _temporary[os.fsdecode(arguments[0])] = None
        _temporary.pop(next(iter(_temporary)) if len(_temporary) > 64 else "", None)
    target = "." if arguments[0] is None else arguments[0]
    tell(event, "" if event in ("network", "import") else target)
    if name == "sqlite3.connect" and isinstance(arguments[0], str | os.PathLike):
        tell("ask", f"{os.fsdecode(arguments[0])}-wal")


def tell(event: Event, target: object) -> None:
    if not isinstance(target, str | bytes | os.PathLike):  # a descriptor
        return
    path = os.fsdecode(target)
    if not is_data(path):
        event = "import"
    elif event == "write" and (any(cache in path for cache in _CACHES) or _is_a_folder(path)):
        event = "append"
    for listener in _listeners:
        listener(event, path)


def is_data(path: str) -> bool:
    is_kernels = f"{path}/".startswith(procfs.KERNEL_FILES) and not path.startswith("/dev/shm/")
    return not (is_kernels or path.endswith(_NOT_DATA) or path.startswith(tuple(_temporary)))


def _is_a_folder(path: str) -> bool:
    """`tempfile` names the folder as it opens a file in it."""
    return bool(_listeners) and original_of(os.access)(os.path.join(path, "."), os.F_OK)


def _opening(event: Event, function: Callable[..., object], /, *given: Any, **named: Any) -> object:
    """In place of a function that is handed a path, and perhaps a mode."""
    is_lstat = original_of(function) is original_of(os.lstat)
    if is_lstat and _is_on_the_way_to_a_file(sys._getframe(2), given):
        return original_of(function)(*given, **named)
    found = [
        v for v in (*given, *named.values()) if isinstance(v, str | os.PathLike) or _is_name(v)
    ]
    mode = named.get("mode", found[1] if len(found) > 1 else "r")
    if found and found[0] not in ("r", "r+", "w"):
        writes = event == "read" and mode in ("r+", "w", "w+", "w-", "x", "a")
        tell("write" if writes else event, found[0])
    return function(*given, **named)


def _is_on_the_way_to_a_file(caller: FrameType, given: tuple[Any, ...]) -> bool:
    """`realpath` asks whether each folder is a link, and then reads the links. A log that appears
    in such a folder changes no read."""
    is_resolving = caller.f_globals is vars(os.path) and "realpath" in caller.f_code.co_name
    return is_resolving and _is_a_folder(os.fsdecode(given[0]))


def _connecting(connect: Callable[..., Any], /, *given: Any, **named: Any) -> object:
    """SQLite opens its file for writing in any case, so only a statement shows a write."""
    database, sqlite = connect(*given, **named), sys.modules["sqlite3"]
    writes = (sqlite.SQLITE_INSERT, sqlite.SQLITE_UPDATE, sqlite.SQLITE_DELETE)
    path = str(given[0] if given else named["database"])

    def authorise(action: int, table: str, column: object, schema: str, trigger: object) -> int:
        if action in writes and schema != "temp" and not table.startswith("sqlite_"):
            tell("write", path)  # what this raises, SQLite turns into an error of its own
        return sqlite.SQLITE_OK

    if path and "memory" not in path.partition("?")[2] and path != ":memory:":
        database.set_authorizer(authorise)
    return database


def _is_name(value: object) -> bool:
    return type(value) is bytes and len(value) < 4096 and b"\0" not in value


def patches_for(
    paths: tuple[str, ...], instead: Callable[..., object], aliases: list[Slot]
) -> list[Patch]:
    """For those of the functions that are imported, also under the names in `aliases`."""
    slots = list(filter(None, map(library_slot, paths)))
    known = {id(original_of(slot.get())) for slot in slots}
    slots += [slot for slot in aliases if id(original_of(slot.get())) in known]
    return [calls_to(slot, instead) for slot in slots]


def file_patches(aliases: list[Slot], writers_only: bool = False) -> list[Patch]:
    """They tell of what raises no audit event."""
    kinds: dict[Event, tuple[str, ...]] = {"write": libraries.WRITERS, "read": libraries.READERS}
    kinds |= {} if writers_only else {"ask": libraries.ASKERS}
    slots = filter(None, map(library_slot, libraries.DATABASES))
    return [calls_to(slot, _connecting) for slot in slots] + [
        patch
        for event, paths in kinds.items()
        for patch in patches_for(paths, functools.partial(_opening, event), aliases)
    ]


def noting_inputs(paths: set[str], most: int) -> None:
    """For good: adds the files that are opened or asked about, and the folders that are listed."""

    def hear(event: Event, path: str) -> None:
        if event in ("read", "ask") and len(paths) < most:
            paths.add(os.path.abspath(path))

    def asking(usual: Callable[..., object], /, *given: Any, **named: Any) -> object:
        if (
            given
            and isinstance(given[0], str | os.PathLike)
            and not _is_a_folder(os.fsdecode(given[0]))
        ):
            tell("ask", given[0])
        return usual(*given, **named)

    listen_for_good(hear)
    patch_for_good(patches_for((*libraries.ASKERS, *libraries.READERS), asking, []))


def lock_patches() -> list[Patch]:
    """For reads that run beside the loop, which HDF5's lock would keep from opening the file."""
    return patches_for(("h5py._hl.files:make_fid",), _without_a_lock, [])


def _without_a_lock(make_fid: Callable[..., object], /, *given: Any, **named: Any) -> object:
    # It fails before HDF5 1.12.1, and for a file that the program has open with its lock.
    with suppress(Exception):
        if given[1] == "r":
            (access := given[3].copy()).set_file_locking(False, ignore_when_disabled=True)
            return make_fid(*given[:3], access, *given[4:], **named)
    return make_fid(*given, **named)


def take_no_locks() -> None:
    """For good, in a fork whose reads are only a check."""
    os.putenv("HDF5_USE_FILE_LOCKING", "FALSE")  # which counts if a read imports the library
    patch_for_good(lock_patches())


def before_any_write(stop: Callable[[str], None]) -> None:
    """For good, in a process whose reads are only a check. `stop` gets the path."""
    withheld: set[str] = set()

    def renaming(usual: Any, source: Any, target: Any, **named: object) -> None:
        """The program's own first read must not find what a check has cached."""
        path = os.fsdecode(target)
        is_cache = any(cache in path for cache in _CACHES)
        if is_cache or named or not is_data(path) or not os.path.isfile(source):
            return usual(source, target, **named)
        if is_data(os.fsdecode(source)):
            stop(path)
        os.remove(source)
        withheld.add(path)

    def hear(event: Event, path: str) -> None:
        if event == "write" or (event == "read" and path in withheld):
            stop(path)

    listen_for_good(hear)
    renames = patches_for(("os:rename", "os:replace"), renaming, [])
    patch_for_good([*file_patches([], writers_only=True), *renames])
