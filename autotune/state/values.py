"""Digests of all that a value holds, and what they cost. They run none of the user's code."""

from __future__ import annotations

import gc
import itertools
import mmap
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache, partial
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from autotune.loaders import rng
from autotune.loaders.patches import original_of
from autotune.loaders.reachable import attributes_of, container_base, is_users, slots_of
from autotune.loaders.torch_internals import sparse_indices, sparse_values, writes_to
from autotune.platform import layouts
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.state import libraries

# Seconds. They are fixed, so that every process and every run makes the same choices.
BYTE_SECONDS = 1e-10  # of an array
PICKLED_SECONDS = 1e-8  # for each byte of a pickle
OBJECT_SECONDS = 3e-6  # for each object that is no plain container
MEMBER_SECONDS = 2.5e-8  # for each member of a dict, a set or a deque
FEW = 32  # members of a container, up to which each is looked at by itself
_SAMPLED = 16  # members, that stand for the cost of all
_CODE = (type, FunctionType, ModuleType)
_PLAIN = frozenset({str, bytes, int, float, complex, bool, type(None), range})


def is_plain(value: object) -> bool:
    return _is_plain_type(type(value))


def _is_plain_type(kind: type) -> bool:
    return kind in _PLAIN or (issubclass(kind, np.generic) and kind is not np.void)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its values lie in this process's memory, in the usual way."""
    is_usual = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_usual = is_usual and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_nested
    return is_usual and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_quantized


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A view. `numpy()` would forbid resizing the tensor from then on."""
    plain = (
        tensor.detach()
        if type(tensor) is torch.Tensor
        else tensor.as_subclass(torch.Tensor).detach()
    )
    if plain.is_floating_point() and plain.dtype not in (torch.half, torch.float, torch.double):
        plain = plain.view(torch.int16 if plain.element_size() == 2 else torch.uint8)
    return np.from_dlpack(plain.resolve_conj())


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """A copy of a contiguous array. One from `from_numpy` could not be resized."""
    tensor = _empty_tensor(array.dtype).new_empty(array.shape)
    layouts.copy_memory(tensor.data_ptr(), array.ctypes.data, array.nbytes)
    return tensor


@cache
def _empty_tensor(kind: np.dtype[Any]) -> torch.Tensor:
    return torch.from_numpy(np.empty(0, kind))


def _owner_of(buffer: Any) -> Any:
    while True:
        if issubclass(type(buffer), np.ndarray) and buffer.base is not None:
            buffer = buffer.base
        elif type(buffer) is memoryview and (owners := gc.get_referents(*gc.get_referents(buffer))):
            buffer = owners[0]  # `obj` would raise once the view is released
        else:
            return buffer


def is_shared(buffer: Any) -> bool:
    """Whether forked processes see each other's writes to it."""
    owner = _owner_of(buffer)
    if issubclass(type(owner), torch.Tensor):
        return is_ordinary(owner) and owner.is_shared()
    if issubclass(type(owner), mmap.mmap):
        return "ACCESS_COPY" not in mmap.mmap.__repr__(owner)
    is_ctypes = hasattr(type(owner), "from_buffer")
    return not owner._b_needsfree_ if is_ctypes else type(owner) is memoryview


def is_pinned(buffer: Any) -> bool:
    """Asking starts the device."""
    owner = _owner_of(buffer)
    return issubclass(type(owner), torch.Tensor) and is_ordinary(owner) and owner.is_pinned()


def members_of(container: Any) -> list[object]:
    """A list itself, else a new one. Of a dict, the keys and then the values."""
    if (base := container_base(container)) is list:
        return container
    if base is dict:
        return [*keys_in_order(container), *dict.values(container)]
    return list(base.__iter__(container)) if base else container.ravel("K").tolist()


def keys_in_order(table: dict[Any, Any]) -> Iterable[object]:
    return (OrderedDict if issubclass(type(table), OrderedDict) else dict).keys(table)


def some_members(container: Any) -> list[object]:
    """Spread over it, in a time that hardly grows with it. Of a dict, values."""
    base = container_base(container)
    if base in (list, tuple):
        every = max(1, base.__len__(container) // _SAMPLED)
        return list(base.__getitem__(container, slice(None, None, every)))
    if base is None:
        return container.flat[:: max(1, container.size // _SAMPLED)].tolist()
    members = dict.values(container) if base is dict else base.__iter__(container)
    every = max(1, min(64, base.__len__(container) // FEW))
    return list(itertools.islice(members, 0, 64 * _SAMPLED, every))


def are_immutable(members: list[object]) -> bool:
    kinds = set(map(type, list.__iter__(members)))
    tuples = {kind for kind in kinds if issubclass(kind, tuple) and not kind.__dictoffset__}
    if not all(_is_plain_type(k) or libraries.is_stateless(k) for k in kinds - tuples):
        return False
    inner = members if kinds == tuples else (m for m in members if type(m) in tuples)
    return not tuples or are_immutable(list(itertools.chain.from_iterable(inner)))  # type: ignore[arg-type]


def digest(value: Any) -> int:
    """Equal in any process for equal content. Raises for a value that cannot be read."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return _of_array(value)
    if kind in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, value))):
        return xxh3_64_intdigest(pickle.dumps(value))
    return _Digester().of(value)


def _of_array(array: np.ndarray) -> int:
    shape = array.shape
    if not array.flags.c_contiguous:
        array = array.T if array.flags.f_contiguous else array.copy()
    is_numeric = array.dtype.kind in "biufc"  # the others have no buffer
    bits = xxh3_64_intdigest(array if is_numeric else layouts.bytes_at(array))  # type: ignore[arg-type]
    return hash((bits, array.dtype.num, shape))


class Content:
    """Calling it digests the value as it is then. The digests compare within this process.

    What cannot change in place counts by its address, and is kept alive so that nothing else gets
    that address. `in_a_fork`, where only reads write, most members are left untouched, since a
    touch copies their page.
    """

    def __init__(self, value: object, in_a_fork: bool = False) -> None:
        self.value, self._in_a_fork = value, in_a_fork
        self._kept: dict[int, object] = {}
        self._is_long = container_base(value) is not None

    def __call__(self) -> int:
        digester, value = _Digester(self._kept, in_a_fork=self._in_a_fork), self.value
        found = digester.addresses(members_of(value)) if self._is_long else None
        self._is_long = found is not None
        found = digester.of(value) if found is None else found
        self._kept = digester.kept
        return found


def seconds_to_digest(value: Any) -> float:
    """With `Content`, by an estimate that reads little of it."""
    if base := container_base(value):
        length, members = base.__len__(value), some_members(value)
        if are_immutable(members):
            return length * (8 * BYTE_SECONDS if base is list else 2 * MEMBER_SECONDS)
        return length / len(members) * _Digester({}, is_dry=True).seconds_for(members)
    return _Digester({}, is_dry=True).seconds_for(value)


class _Sum:
    def __init__(self) -> None:
        self.hash, self.bytes = xxh3_64(), 0

    def write(self, content: Any) -> None:
        self.hash.update(content)
        self.bytes += min(memoryview(content).nbytes, 2**17)  # a longer piece is one plain block


class _Digester(pickle.Pickler):
    """A pickler walks plain containers at the speed of C. What it writes is never loaded.

    With `known`, the `kept` of the last digest, immutable values count by address.
    """

    def __init__(
        self, known: dict[int, object] | None = None, is_dry: bool = False, in_a_fork: bool = False
    ) -> None:
        self._in_a_fork = in_a_fork
        self._sum, self._known, self._is_dry = _Sum(), known, is_dry
        self.kept: dict[int, object] = {}
        self._seconds = 0.0
        super().__init__(self._sum, 4)

    def of(self, value: object) -> int:
        self.dump(value)
        return self._sum.hash.intdigest()

    def seconds_for(self, value: object) -> float:
        self.dump(value)
        return self._seconds + self._sum.bytes * PICKLED_SECONDS

    def addresses(self, members: Any) -> int | None:
        """Of a list or an array of objects. None if a member can change in place."""
        assert self._known is not None
        is_list = issubclass(type(members), list)
        view = layouts.member_addresses(members) if is_list else layouts.bytes_at(members)
        key = xxh3_64_intdigest(view)
        if key not in self._known:
            if self._in_a_fork and len(view) > 2**16:
                copy = some_members(members)
            else:
                copy = list.copy(members) if is_list else members_of(members)
            if not are_immutable(copy):
                return None
            self._known[key] = copy
        self.kept[key] = self._known[key]
        return key

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        self._seconds += OBJECT_SECONDS
        return tuple, (), (type(value).__name__, self._content(original_of(value)))

    def _content(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value), attributes_of(value)
        if issubclass(kind, np.ndarray):
            return self._array(np.asarray(value)), attributes_of(value).get("_mask")
        if issubclass(kind, np.generic) and not value.dtype.hasobject:
            return value.tobytes()
        if kind is FunctionType and value.__closure__ and is_users(value.__module__):
            return value.__qualname__, list(map(cell_value, value.__closure__))
        if issubclass(kind, type | FunctionType | BuiltinFunctionType):
            return value.__qualname__
        if issubclass(kind, ModuleType):
            return attributes_of(value).get("__name__")
        if rng.is_generator(value):
            return rng.state_hash(value)
        if view := libraries.view_of(kind):
            return view(value)
        if libraries.is_stateless(kind):
            is_path = issubclass(kind, PurePath)
            return PurePath.__str__(value) if is_path else attributes_of(value).get("_name_")
        for plain in (str, bytes, int, float):
            if issubclass(kind, plain):
                return plain.__repr__(value), attributes_of(value)
        if self._known is not None and libraries.is_immutable(kind):
            self.kept[id(value)] = value
            return id(value)
        base = container_base(value)
        if base or not has_hidden_state(kind):
            slots = [slot_value(slot, value) for slot in slots_of(kind).values()]
            return attributes_of(value), slots, base and list.copy(members_of(value))
        if is_users(kind.__module__) and kind.__module__ != "builtins":
            raise TypeError(f"a {kind.__name__} keeps its state in C")
        return self._other(value)

    def _other(self, value: Any) -> object:
        if issubclass(type(value), memoryview | mmap.mmap) or hasattr(type(value), "from_buffer"):
            return self._array(np.frombuffer(value, np.uint8))
        _, *parts = value.__reduce_ex__(4)
        return [list(part) if hasattr(part, "__next__") else part for part in parts]

    def _tensor(self, tensor: torch.Tensor) -> object:
        if is_ordinary(tensor):
            return self._array(as_array(tensor)) if tensor.numel() else tuple(tensor.shape)
        if torch.nn.parameter.is_lazy(tensor):
            return None
        if tensor.is_cpu and type(tensor) is torch.Tensor and tensor.layout is not torch.strided:
            return sparse_indices(tensor.detach()), sparse_values(tensor.detach())
        return writes_to(tensor)  # reading a device would wait for its work

    def _array(self, array: np.ndarray) -> object:
        if not array.dtype.hasobject:
            self._seconds += array.nbytes * BYTE_SECONDS * (1 if array.flags.forc else 8)
            return None if self._is_dry else _of_array(array)
        if self._is_dry and array.size:
            some = some_members(array)
            each = 8 * BYTE_SECONDS if are_immutable(some) else seconds_to_digest(some) / len(some)
            self._seconds += array.size * each
            return None
        if self._known is not None and array.dtype == object:
            whole = array if array.flags.forc else array.copy()
            if (found := self.addresses(whole)) is not None:
                return found, array.shape
        return array.tolist()


class _ExactDigester(_Digester):
    """Only data counts by its content. Code, handles and the like count by their address."""

    def _content(self, value: Any) -> object:
        kind, self.kept[id(value)] = type(value), value
        layout: object = None
        if issubclass(kind, torch.Tensor) and is_ordinary(value) and not value.is_shared():
            layout = value.dtype, value.stride()
        elif kind is np.ndarray and not is_shared(value):
            layout = value.dtype, value.strides, value.flags.writeable
        elif not _is_all_content(value):
            return id(value)
        return id(kind), repr(layout), super()._content(value)


def _is_all_content(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.generic | PurePath) or kind in (partial, MethodType):
        return True
    if kind is OrderedDict:  # as every module has, for its hooks
        return not value
    is_special = libraries.view_of(kind) or libraries.is_stateless(kind) or rng.is_generator(value)
    return not (is_special or has_hidden_state(kind) or issubclass(kind, _CODE))


def are_equal(one: object, other: object, most_seconds: float) -> bool:
    """False also where that cannot be shown in about that time."""
    try:
        if 2 * seconds_to_digest(one) > most_seconds:
            return False
        first, second = _ExactDigester(), _ExactDigester()
        return first.of(one) == second.of(other)
    except Exception:
        raise_if_from_a_handler()
        return False


def has_hidden_state(kind: type) -> bool:
    """Whether its objects hold more than their attributes and members show."""
    return any(map(layouts.has_c_fields, kind.__mro__)) and not issubclass(
        kind, str | bytes | int | float
    )


def slot_value(slot: Any, holder: object) -> object:
    try:
        return slot.__get__(holder)
    except AttributeError:  # not yet assigned
        return None


def cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None
