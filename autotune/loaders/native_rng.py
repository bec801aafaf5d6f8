"""Random generators inside native libraries, of which every fork gets the same copy."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from autotune.platform import layouts, libc


class NativeGenerator:
    """One whose state can be read and put back."""

    name: str

    def get_state(self) -> Any:
        raise NotImplementedError

    def set_state(self, state: Any) -> None:
        raise NotImplementedError

    def seed(self, value: int) -> None:
        raise NotImplementedError

    def snapshot(self) -> object:
        """Equal for equal states, and quick."""
        return self.get_state()


class _Libc(NativeGenerator):
    name = "libc's generator"

    def get_state(self) -> Any:
        return libc.get_state()

    def set_state(self, state: Any) -> None:
        libc.set_state(state)

    def seed(self, value: int) -> None:
        libc.seed(value)


class _Numba(NativeGenerator):
    """It has one for `random` and one for `np.random`, in each thread."""

    name = "numba's generator"

    def _states(self) -> list[tuple[Any, int]]:
        if (helpers := sys.modules.get("numba._helperlib")) is None:
            return []
        addresses = helpers.rnd_get_py_state_ptr(), helpers.rnd_get_np_state_ptr()
        return [(helpers, address) for address in addresses]

    def get_state(self) -> Any:
        return [helpers.rnd_get_state(address) for helpers, address in self._states()]

    def set_state(self, state: Any) -> None:
        for (helpers, address), own in zip(self._states(), state, strict=False):
            helpers.rnd_set_state(address, own)

    def seed(self, value: int) -> None:
        for number, (helpers, address) in enumerate(self._states()):
            helpers.rnd_seed(address, np.array([value, number], np.uint64).tobytes())

    def snapshot(self) -> object:
        return [layouts.twister_words(address).raw for _, address in self._states()]


NUMBA = _Numba()
NATIVE_GENERATORS = (_Libc(), NUMBA)


def seed_unreadable(value: int) -> None:
    """Those whose state cannot be read, and so cannot be put back."""
    libc.seed_48(value)
    if set_seed := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        set_seed(value % (2**31 - 1) + 1)
