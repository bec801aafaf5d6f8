"""The stages that turn each byte into a number. The library itself fills a table of all 256."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autotune.fast.kernels.build import kernels
from autotune.fast.kernels.geometry import V1
from autotune.loaders.torch_internals import is_plain_tensor
from autotune.platform.signal_errors import raise_if_from_a_handler

_V2 = "torchvision.transforms.v2."
# Each with the attributes that decide what it does.
FIRST: dict[tuple[str, str], tuple[str, ...]] = {
    **{(V1, name): () for name in ("ToTensor", "PILToTensor")},
    **{(f"{_V2}_type_conversion", name): () for name in ("PILToTensor", "ToImage")},
    (f"{_V2}_deprecated", "ToTensor"): (),
    **{("timm.data.transforms", name): () for name in ("MaybeToTensor", "MaybePILToTensor")},
}
LATER: dict[tuple[str, str], tuple[str, ...]] = {
    **{(module, "Normalize"): ("mean", "std") for module in (V1, f"{_V2}_misc")},
    **{(module, "ConvertImageDtype"): ("dtype",) for module in (V1, f"{_V2}_misc")},
    (f"{_V2}_misc", "ToDtype"): ("dtype", "scale"),
    (f"{_V2}_type_conversion", "ToPureTensor"): (),
}
_MAX_TABLES = 64
_NUMBERS = frozenset({int, float, np.float32, np.float64})

_tables: dict[object, Table | None] = {}


class Table:
    def __init__(self, stages: Sequence[Any], mode: str) -> None:
        """Raises where the stages do, or give something else than a tensor of their input."""
        self.bands = len(mode)
        ramp = np.arange(256, dtype=np.uint8).repeat(self.bands).tobytes()
        result = sys.modules["PIL.Image"].frombytes(mode, (32, 8), ramp)
        for stage in stages:
            result = stage(result)
        self._kind, plain = type(result), result.as_subclass(torch.Tensor)
        if (
            not is_plain_tensor(plain)
            or plain.shape != (self.bands, 8, 32)
            or plain.element_size() > 4
        ):
            raise TypeError("these stages have no table")
        self._values, self._is_planar = plain.contiguous(), plain.stride(0) != 1
        self._form = self.bands, self._values.data_ptr(), plain.element_size()

    def applied_to(self, array: np.ndarray) -> torch.Tensor:
        (height, width, _), library = array.shape, kernels()
        strides = (
            (height * width, width, 1) if self._is_planar else (1, width * self.bands, self.bands)
        )
        result = self._values.new_empty_strided((self.bands, height, width), strides)
        assert library
        source = array.ctypes.data, *array.strides[:2], width, height
        library.look_up(*source, *self._form, result.data_ptr(), self._is_planar)
        return result if self._kind is torch.Tensor else result.as_subclass(self._kind)


def table_for(stages: Sequence[tuple[Any, tuple[str, ...]]], mode: str) -> Table | None:
    """For the stages as they are now."""
    key: list[object] = [mode, torch.get_default_dtype()]
    for stage, names in stages:
        key.append(type(stage))
        for name in names:
            key.append(_frozen(getattr(stage, name)))
    try:
        return _tables[tuple(key)]
    except TypeError:  # a setting of an unusual kind
        return None
    except KeyError:
        pass
    if len(_tables) >= _MAX_TABLES:  # they are drawn at random, it seems
        return None
    try:
        table = Table([stage for stage, _ in stages], mode)
    except Exception:  # the stages will raise it themselves
        raise_if_from_a_handler()
        table = None
    _tables[tuple(key)] = table
    return table


def _frozen(value: Any) -> object:
    """A list, which has no hash, for one that cannot be frozen."""
    if type(value) in (list, tuple):  # a tensor among them would count by its identity
        return tuple(value) if _NUMBERS.issuperset(map(type, value)) else []
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, tuple(value.tolist()) if value.ndim == 1 else []
    return value
