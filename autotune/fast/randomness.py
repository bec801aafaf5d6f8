"""Notices a read that is random: by the generators that it moves, or the entropy that it takes."""

from __future__ import annotations

import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from autotune.loaders import rng
from autotune.loaders.patches import class_slot, item_slot, patched, to
from autotune.loaders.reachable import is_users

_HANDING_OVER = {f"multiprocessing.{name}" for name in ("queues", "resource_sharer", "connection")}
_known_states: dict[int, tuple[object, rng.State]] = {}  # of the global generators, by raw state


@contextmanager
def entropy_from(source: Callable[[int], bytes]) -> Iterator[None]:
    """In place of the system's, which seeds every generator of Python and NumPy that is given no
    seed."""
    system, seed = os.urandom, random.Random.seed

    def urandom(count: int) -> bytes:
        caller: Any = sys._getframe(1)
        is_an_id = caller.f_globals.get("__name__") == "uuid"  # as clients give their requests
        if is_an_id and not is_users(caller.f_back.f_globals.get("__name__")):
            return system(count)
        return source(count)

    def seed_from_source(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, source(32) if a is None else a, version)

    slots = item_slot(vars(os), "urandom"), item_slot(vars(random), "_urandom")
    seeding = to(class_slot(random.Random, "seed"), seed_from_source)
    with patched([*(to(slot, urandom) for slot in slots), seeding]):
        yield


def _is_handing_a_batch_over() -> bool:
    """Any other thread may be working for the read."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") in _HANDING_OVER for frame, _ in frames)


def _state_of(generator: rng.Generator, raw_state: object) -> rng.State:
    """Getting it takes far longer than seeing that it has not moved."""
    if _known_states.get(id(generator), (None,))[0] != raw_state:
        _known_states[id(generator)] = raw_state, rng.state_of(generator)
    return _known_states[id(generator)][1]


class Draws:
    """Since it was made."""

    def __init__(self, owned: Sequence[rng.Generator]) -> None:
        shared = rng.global_generators()
        self._generators = [*shared, *owned]
        self._raw_states = list(map(rng.raw_state_of, self._generators))
        self._states = [*map(_state_of, shared, self._raw_states), *map(rng.state_of, owned)]
        self._took_entropy = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        system, reader = os.urandom, threading.current_thread()

        def noted(count: int) -> bytes:
            if threading.current_thread() is reader or not _is_handing_a_batch_over():
                self._took_entropy = True
            return system(count)

        with entropy_from(noted):
            yield

    @property
    def happened(self) -> bool:
        return (
            self._took_entropy or list(map(rng.raw_state_of, self._generators)) != self._raw_states
        )

    def undo(self) -> None:
        self._took_entropy = False
        for generator, state in zip(self._generators, self._states, strict=True):
            rng.set_state(generator, state)
