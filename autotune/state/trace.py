"""Follows reads as they run, to learn what they used that no look at memory would show."""

from __future__ import annotations

import linecache
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Literal

from autotune.loaders.patches import Patch, patched
from autotune.loaders.torch_internals import is_loaders_thread
from autotune.platform import procfs
from autotune.state import file_events, libraries
from autotune.state.files import Signature, settled_signature_of, signature_of
from autotune.state.tables import UNREADABLE, RowRecorder, Table
from autotune.state.walk import ReadWalk

MAX_HELD = 64  # files that stay open, or whose content reads have kept
REREADS = 3  # times its size, that reading a file may take from it
NETWORK, UNSEEN = "reads use the network, or start a program", "reads use files through C"
# Code asks with these whether something is there, and gets the same answer each time.
_LOOKS = (StopIteration, KeyError, AttributeError, ModuleNotFoundError)
Stops = Literal["nothing", "writes", "effects"]
# The files with their signatures; and each row as its table's number, its key and its digest.
Manifest = tuple[Sequence[tuple[str, Signature]], Sequence[tuple[int, Any, int]]]


class Stopped(BaseException):
    """Ends a read before it does what it must not do here. No Exception, which it might catch."""


@dataclass(eq=False)
class Inputs:
    """Of one read, or of one batch."""

    stops: Stops = "nothing"
    waits: bool = False  # for a file that is too new to be told from its next version
    files: dict[str, Signature] = field(default_factory=dict)
    rows: list[tuple[Table, Any, int]] = field(default_factory=list)
    outside: str = ""  # what it used that cannot be checked, and that `static_data` vouches for
    effect: str = ""  # why it cannot be skipped
    unchecked: str = ""  # the path of a table that it used in some other way than by rows
    wrote: str = ""  # the path of a file
    drew: bool = False  # from a native generator that cannot be read
    was_stopped: bool = False  # also where a bare `except` has let it go on
    allowed_bytes: int = 0

    def written_tables(self) -> list[str]:
        """Call it as the read ends."""
        return [table.path for table, key, then in self.rows if table.digest_of(key) != then]


class _Active(threading.local):
    inputs: tuple[Inputs, ...] = ()  # of this thread's reads, the outermost first


_active = _Active()
_everywhere: list[Inputs] = []  # a read may hand its work to another thread


def _listeners() -> Sequence[Inputs]:
    if _active.inputs or is_loaders_thread(threading.current_thread()):
        return _active.inputs
    return tuple(_everywhere)


def _on_event(event: file_events.Event, path: str) -> None:
    signature = None
    for inputs in _listeners():
        if event in ("read", "ask"):
            if path not in inputs.files:
                signature = signature or settled_signature_of(path, inputs.waits)
                inputs.files[path] = signature
            inputs.allowed_bytes += REREADS * sum(inputs.files[path][:1]) + 4096
        elif event == "network":
            inputs.outside = NETWORK
        elif event == "import":
            inputs.allowed_bytes += 2**30
        elif event == "write":
            inputs.wrote = path
    if event in ("write", "append"):
        _on_effect("reads write to a file", is_a_write=event == "write")


def _on_effect(what: str, is_a_write: bool = False) -> None:
    for inputs in _listeners():
        inputs.effect = what
    for inputs in reversed(_active.inputs):
        if inputs.stops == "effects" or (inputs.stops == "writes" and is_a_write):
            inputs.was_stopped = True
            raise Stopped(what)


def _printing(function: Callable[..., object], /, *given: object, **named: object) -> object:
    if _active.inputs:
        _on_effect("reads print or log")
    return function(*given, **named)


def _warning(show: Callable[..., object], /, *given: object) -> object:
    """The read goes on, since Python would not show it a second time."""
    for inputs in _listeners():
        inputs.effect = inputs.effect or "the read gave a warning"
    return show(*given)


def _drawing(function: Callable[..., object], /, *given: object, **named: object) -> object:
    _on_effect("the read is random")
    for inputs in _listeners():
        inputs.drew = True
    return function(*given, **named)


def _note_row(table: Table, key: object) -> None:
    if listeners := _listeners():
        found = UNREADABLE if key is ... else table.digest_of(key)
        for inputs in listeners:
            if found == UNREADABLE:
                inputs.unchecked = table.path
            else:
                inputs.rows.append((table, key, found))


def pass_on(read: Inputs) -> None:
    """Tells whoever traces this thread's batch what a read on another thread has used."""
    for inputs in _active.inputs:
        inputs.files.update(read.files)
        inputs.rows += read.rows
        inputs.outside = inputs.outside or read.outside
        inputs.unchecked = inputs.unchecked or read.unchecked


class Tracer:
    """For the reads of one process. With `static_data`, it takes files and services on trust."""

    def __init__(self, walk: ReadWalk, static_data: bool) -> None:
        self.static_data = static_data
        self._held: dict[str, Signature] = {}
        self._is_connected = False
        self._descriptors = self._before = set(procfs.open_descriptors())
        self._now: dict[str, Signature] = {}
        self.follow(walk)

    def follow(self, walk: ReadWalk) -> None:
        """In place of the last walk of the same dataset."""
        self._walk, self._modules = walk, 0
        self._tables = {table.number: table for table in walk.tables}
        self._numbers = {id(table.value): table.number for table in walk.tables}
        self._is_connected |= bool(walk.services)
        for path in () if self.static_data else walk.files:
            if path not in self._held:
                self._held[path] = settled_signature_of(path, waits=True)

    def _patches(self) -> list[Patch]:
        if self._modules != len(sys.modules):
            self._modules, aliases = len(sys.modules), self._walk.functions
            self._known = file_events.file_patches(aliases, writers_only=self.static_data)
            self._known += file_events.patches_for(libraries.PRINTERS, _printing, aliases)
            self._known += file_events.patches_for(libraries.SHOWS_A_WARNING, _warning, [])
            self._known += file_events.patches_for(libraries.DRAWS, _drawing, aliases)
            self._known += [
                (slot, partial(_recorder, table))
                for table in self._walk.tables
                for slot in table.slots
            ]
        return self._known

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around calls of `tracing`, which may come from several threads."""
        self._before = set() if self.static_data else set(procfs.open_descriptors())
        with patched(self._patches()), file_events.listening(_on_event):
            yield

    @contextmanager
    def tracing(self, inputs: Inputs, notes_errors: bool = False) -> Iterator[None]:
        outer, tracer, patches = _active.inputs, sys.gettrace(), len(self._known)
        before = 0 if self.static_data else procfs.bytes_read()
        _active.inputs = (*outer, inputs)
        _everywhere.append(inputs)
        if notes_errors := notes_errors and bool(self._walk.code.catching):
            sys.settrace(partial(self._on_call, inputs))
        try:
            yield
        finally:
            if notes_errors:
                sys.settrace(tracer)
            _active.inputs = outer
            _everywhere.remove(inputs)
        if self.static_data:
            inputs.outside = ""
        elif self._is_connected:
            inputs.outside = NETWORK
        elif patches != len(self._patches()):  # a library that was not there to be patched
            inputs.outside = UNSEEN
        elif (moved := procfs.bytes_read() - before) > inputs.allowed_bytes:
            held = sum(REREADS * sum(signature[:1]) for signature in self._held.values())
            inputs.outside = inputs.outside or (
                UNSEEN if moved > inputs.allowed_bytes + held else ""
            )

    def _on_call(self, inputs: Inputs, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and issubclass(argument[0], Exception):
            if argument[0] not in _LOOKS:
                inputs.effect = inputs.effect or f"the read met an error ({argument[0].__name__})"
        elif event == "call":
            if frame.f_code not in self._walk.code.catching:
                return None
            frame.f_trace_lines = False
            return partial(self._on_call, inputs)
        return frame.f_trace

    def hold(self, reads: Sequence[Inputs], kept_content: bool) -> None:
        """After reads. Later ones rely on the files that these left open, without a word.
        `kept_content`: they may also have kept what they read."""
        if self.static_data:
            return
        files = {path: found for inputs in reads for path, found in inputs.files.items()}
        now = set(procfs.open_descriptors()) if reads else set()
        targets = {number: procfs.target_of(number) for number in now - self._descriptors}
        if any(inputs.outside == NETWORK for inputs in reads):
            self._is_connected |= any(target.startswith("socket:") for target in targets.values())
        opened = {n: path for n, path in targets.items() if _is_data_file(path)}
        inodes = {signature_of(path)[3:] for path in opened.values()}
        for path, found in files.items():
            if (
                kept_content
                or path in linecache.cache
                or (found and found[3:] in inodes)
                or (path.endswith("-wal") and opened)
            ):
                self._held.setdefault(path, found)
        for number in opened.keys() - self._before:  # also where C has opened it unheard
            if opened[number] not in self._held:
                self._held[opened[number]] = settled_signature_of(opened[number], waits=True)

    @property
    def holds_too_many(self) -> bool:
        return len(self._held) > MAX_HELD

    def manifest_of(self, inputs: Inputs) -> Manifest:
        """Any process that has the same dataset can check it."""
        held = {} if self.holds_too_many else self._held
        files = () if self.static_data else tuple({**inputs.files, **held}.items())
        numbers = self._numbers  # a table that is not among them is digested whole
        rows = [(numbers[id(t.value)], k, d) for t, k, d in inputs.rows if id(t.value) in numbers]
        return files, rows

    def forget_signatures(self) -> None:
        """Before each batch, within which a file is asked about once."""
        self._now.clear()

    def changed_file(self, manifest: Manifest) -> str:
        now = self._now
        for path, then in manifest[0]:
            if (found := now.get(path)) is None:
                found = now[path] = signature_of(path)
            if found != then:
                return path
        return ""

    def changed_table(self, manifest: Manifest) -> str:
        for number, key, then in manifest[1]:
            if (table := self._tables.get(number)) is None:
                return "a table of the dataset"
            if table.digest_of(key) != then:
                return table.path
        return ""

    def rely_on(self, manifest: Manifest) -> None:
        """Tells whoever traces this batch what a read that was skipped would have used."""
        for inputs in _active.inputs:
            inputs.files.update(manifest[0])
            inputs.rows += [(self._tables[number], key, then) for number, key, then in manifest[1]]


def _is_data_file(target: str) -> bool:
    return (
        target.startswith("/") and not target.endswith("(deleted)") and file_events.is_data(target)
    )


def _recorder(table: Table, held: object) -> object:
    return RowRecorder(table, _note_row) if held is table.value else held
