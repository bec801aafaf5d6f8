"""In a worker that is reused: going back to its start, and starting anew."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from autotune.engine.stages import Fetch, Layer, Stage
from autotune.engine.starting_point import StartingPoint, what_piles_up
from autotune.loaders import rng, torch_internals
from autotune.loaders.patches import patched
from autotune.platform.signal_errors import suppress
from autotune.process.open_files import release_locks_and_ports
from autotune.state import file_events, libraries
from autotune.state.files import Signature, is_a_file, settled_signature_of, signature_of
from autotune.state.walk import Reads

FIRST_FILES = 32  # that a worker reads, whose content a library may have kept


class Turn(IntEnum):
    GO_BACK = 1
    HAS_GONE_BACK = 2
    LOOK_AT_FILES = 3
    HAS_LOOKED = 4
    START = 0


class Restarting(Stage):
    """Between two passes torch's workers are told to resume five times, once for each `Turn`.
    They answer before they act, so the turn after a question says that it is done. `shared` holds
    the next seed, and each worker's answer. `rewinds` counts the other times that they are told to
    resume, within a pass."""

    layer = Layer.RESTARTS

    def __init__(
        self, shared: Any, rewinds: Any, reads: Any, init: object, were_tried: bool
    ) -> None:
        self._rewinds, self._rewound, self._were_tried = rewinds, 0, were_tried
        self._shared, self._reads, self._init, self._resumes = shared, reads, init, 0
        self._first_files: dict[str, Signature] | None = None

    def start(self, worker: int, init: Callable[[], None]) -> None:
        if not self._resumes:
            gc.freeze()  # a collection would copy every page of objects that it has inherited
            release_locks_and_ports()
            self._first = StartingPoint(self._reads, self._init, in_a_fork=True)
            self._states = list(map(rng.state_of, self._first.generators))
        self._worker, before = worker, what_piles_up()
        init()
        self._may_start_again = before == what_piles_up()

    def fetch(self, reads: Reads, request: object, inner: Fetch) -> object:
        if self._first_files is not None:
            return inner(request)
        files = self._first_files = {}

        def opening(usual: Callable[..., object], /, *given: Any, **named: Any) -> object:
            if given and isinstance(given[0], str | os.PathLike) and len(files) < FIRST_FILES:
                if file_events.is_data(path := os.fsdecode(given[0])) and is_a_file(path):
                    files[path] = settled_signature_of(path, waits=True)
            return usual(*given, **named)

        # An audit hook would stay, and slow every read.
        with patched(file_events.patches_for(libraries.OPENERS, opening, [])):
            return inner(request)

    def resume(self, start: Callable[[], None], stages: Sequence[Stage]) -> bool:
        if self._rewound < self._rewinds.value:
            self._rewound += 1
            return True
        self._resumes += 1
        turn, answer = Turn(self._resumes % len(Turn)), 1 + self._worker
        if turn is Turn.GO_BACK:
            for stage in stages:
                stage.end_pass()
            for stream in (sys.stdout, sys.stderr):  # as a worker does that ends
                with suppress(Exception):
                    stream.flush()
            with suppress(OSError):  # its folder is gone
                is_back = self._first.go_back(self._were_tried)
                self._shared[answer] = is_back and self._may_start_again
        elif turn is Turn.LOOK_AT_FILES:
            files = (self._first_files or {}).items()
            self._shared[answer] = all(signature_of(path) == then for path, then in files)
        elif turn is Turn.START:
            for generator, state in zip(self._first.generators, self._states, strict=True):
                rng.set_state(generator, state)
            torch_internals.seed_as_a_new_worker(self._shared[0])
            start()
        return turn is Turn.START
