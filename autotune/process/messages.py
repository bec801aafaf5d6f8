"""What a child tells the process that supervises it, and the file that carries it."""

import os
import pickle
import struct
import time
from pathlib import Path
from typing import Literal, NamedTuple

import cloudpickle

from autotune.process.memory import Baseline
from autotune.schema.records import Failure

HEARTBEAT_SECONDS = 0.2
_LENGTH = struct.Struct("Q")

Awaited = Literal["batch", "step"]


class Alive(NamedTuple):
    awaits: Awaited


class Importing(NamedTuple):
    module: str


class WorkersStarted(NamedTuple):
    pids: list[int]


class StepMemory(NamedTuple):
    """What the step itself took, which does not count as loading's."""

    bytes: int


class Note(NamedTuple):
    """A part of the result, ahead of it."""

    value: object


class Finished(NamedTuple):
    result: object


Message = Alive | Importing | WorkersStarted | Baseline | StepMemory | Note | Finished | Failure


class MessageFile:
    """A child's messages, in a file of their own, so that the user's prints cannot mix in."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._last = ("", 0.0)

    @property
    def scratch(self) -> Path:
        return self.path.parent

    def open(self) -> None:
        """Up front: a trial may run out of descriptors, and must still be able to say so."""
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        self._file = os.open(self.path, flags)

    def send(self, message: Message) -> None:
        data = cloudpickle.dumps(message)
        # One write: when a worker dies, torch raises between any two statements.
        view = memoryview(_LENGTH.pack(len(data)) + data)
        while view:
            view = view[os.write(self._file, view) :]

    def expect(self, what: Awaited) -> None:
        """A sign of life. Cheap enough to call for every batch."""
        now = time.monotonic()
        if what != self._last[0] or now - self._last[1] > HEARTBEAT_SECONDS:
            self._last = (what, now)
            self.send(Alive(what))

    def receive(self) -> list[Message]:
        received = []
        if self.path.stat().st_size > self._offset:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
                    if len(data := file.read(*_LENGTH.unpack(header))) < _LENGTH.unpack(header)[0]:
                        break
                    received.append(pickle.loads(data))
                    self._offset = file.tell()
        return received
