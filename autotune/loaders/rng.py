"""The global random generators, and those that objects own."""

import functools
import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import numpy as np
import torch

from autotune.loaders.native_rng import NATIVE_GENERATORS, NativeGenerator
from autotune.loaders.reachable import reachable
from autotune.platform import layouts

Generator = (
    random.Random | np.random.Generator | np.random.RandomState | torch.Generator | NativeGenerator
)
State = Any  # whatever a generator of the user's gives as its state
_PYTHONS, _NUMPYS = random._inst, np.random.mtrand._rand
_PYTHONS_FIELDS = layouts.fields_of(_PYTHONS, random.Random.__mro__[1])
_NUMPYS_FIELDS = layouts.fields_of(_NUMPYS, np.random.RandomState)


def is_generator(value: object) -> TypeGuard[Generator]:
    return issubclass(type(value), Generator) and not issubclass(type(value), random.SystemRandom)


def generators_among(values: Iterable[object]) -> list[object]:
    """Quick for a module's many functions."""
    members = list(values)
    kinds = {kind for kind in set(map(type, members)) if issubclass(kind, Generator)}
    return [one for one in members if type(one) in kinds and is_generator(one)] if kinds else []


def global_generators() -> list[Generator]:
    """Those of Python, NumPy, torch on the CPU, and native libraries."""
    return [random._inst, np.random.mtrand._rand, torch.default_generator, *NATIVE_GENERATORS]


def state_of(generator: Generator) -> State:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: State) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def owned_generators(*owners: object, depth: int = 8) -> list[Generator]:
    shared = global_generators()
    found = filter(is_generator, reachable(*owners, depth=depth))
    return [generator for generator in found if not any(generator is other for other in shared)]


def raw_state_of(generator: Generator) -> object:
    """Equal for equal states of one generator. The states of the global ones take 100 microseconds
    to get and compare, too long for every batch, so their memory is read instead."""
    if generator is _PYTHONS:
        return _PYTHONS_FIELDS.raw, vars(generator).get("gauss_next")
    if generator is _NUMPYS and (words := _words_of(np.random.mtrand.get_bit_generator())):
        return words.raw, _NUMPYS_FIELDS.raw  # with a spare normal number
    if isinstance(generator, NativeGenerator):
        return generator.snapshot()
    state = state_of(generator)
    return state if isinstance(generator, random.Random) else _bytes(state)


@functools.lru_cache(1)  # which keeps the words alive
def _words_of(bits: np.random.BitGenerator) -> Any:
    is_twister = type(bits) is np.random.MT19937
    return layouts.twister_words(bits.ctypes.state_address) if is_twister else None


def state_hash(generator: Generator) -> int:
    """64 bits, equal in any process for equal states."""
    return int.from_bytes(hashlib.sha256(_bytes(state_of(generator))).digest()[:8], "little")


def _bytes(state: State) -> bytes:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    if isinstance(state, dict):
        return b"".join(map(_bytes, state.values()))
    if isinstance(state, tuple) and isinstance(state[1], np.ndarray):
        return state[1].tobytes() + repr(state[2:]).encode()
    return state.tobytes() if isinstance(state, np.ndarray) else repr(state).encode()


def seed(generator: Generator, value: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(value).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, random.Random | NativeGenerator):
        generator.seed(value)
    else:
        generator.seed(divmod(value % 2**64, 2**32))  # one word would repeat within a long training


def advance(generator: Generator) -> None:
    """To another state, which follows from this one."""
    if isinstance(generator, NativeGenerator):
        generator.seed(state_hash(generator))
    elif isinstance(generator, torch.Generator):
        torch.rand((), generator=generator, device=generator.device)
    else:
        generator.random()


def seed_globals(value: int, owned: Iterable[Generator] = ()) -> None:
    for generator in (*global_generators(), *owned):
        seed(generator, value)


@contextmanager
def keeping_states(generators: list[Generator]) -> Iterator[None]:
    states = [state_of(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)
