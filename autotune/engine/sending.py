"""How a batch gets from its worker to the training process.

torch hands each tensor over through a connection of its own, in memory that is mapped afresh.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from autotune.engine.stages import Fetch, Layer, Stage
from autotune.loaders.torch_internals import is_plain_tensor
from autotune.platform.layouts import memory_at
from autotune.platform.signal_errors import suppress
from autotune.state.walk import Reads

SMALL_BATCH = 2**19  # bytes, up to which a batch goes through the worker's pipe
ALIGNMENT = 64
LARGE_VIEW = 2**20  # bytes of a storage beyond its tensor, from which it is taken for the dataset's

Part = tuple[int, int]  # where a storage starts, and its bytes


class TooLarge(Exception):
    pass


class Packer(pickle.Pickler):
    """Pickles as torch's queue would, but for the storages of plain tensors. `place` puts each
    of those somewhere, and says where."""

    dispatch_table: Any

    def __init__(self, place: Callable[[torch.UntypedStorage], Part]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.dispatch_table = ForkingPickler(self.file).dispatch_table
        self._place, self._parts = place, dict[int, tuple[Part, object]]()

    def persistent_id(self, value: Any) -> object:
        return tuple(value) if type(value) is _Placed else None

    def reducer_override(self, value: Any) -> Any:
        if not is_plain_tensor(value):
            return NotImplemented
        storage = value.untyped_storage()
        if not storage.nbytes() or storage.nbytes() > 2 * value.nbytes + LARGE_VIEW:
            return NotImplemented
        if id(storage) not in self._parts:  # two may view one array, and torch copies each
            self._parts[id(storage)] = self._place(storage), storage
        layout = value.storage_offset(), tuple(value.shape), value.stride()
        return _tensor, (_Placed(self._parts[id(storage)][0]), value.dtype, *layout)


class _Placed(tuple[int, int]):
    pass


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


class _Unpacker(pickle.Unpickler):
    storage_at: Callable[[int, int], torch.UntypedStorage]

    def persistent_load(self, part: Part) -> torch.UntypedStorage:
        return self.storage_at(*part)


def unpack(skeleton: bytes, storage_at: Callable[[int, int], torch.UntypedStorage]) -> object:
    unpacker, storages = _Unpacker(io.BytesIO(skeleton)), dict[Part, torch.UntypedStorage]()
    unpacker.storage_at = lambda *part: (
        storages[part] if part in storages else storages.setdefault(part, storage_at(*part))
    )
    try:
        return unpacker.load()
    finally:
        storages.clear()


def bytes_of(storage: torch.UntypedStorage) -> Any:
    return memory_at(storage.data_ptr(), storage.nbytes())


def storage_over(memory: np.ndarray) -> torch.UntypedStorage:
    storage = torch.from_numpy(memory).untyped_storage()
    vars(storage)["memory"] = memory  # `share_memory_` lets go of it, while arrays still view it
    return storage


def storage_from(content: np.ndarray) -> torch.UntypedStorage:
    """A copy, aligned as torch aligns."""
    memory = torch.empty(len(content), dtype=torch.uint8, device="cpu").numpy()
    memory[:] = content
    return storage_over(memory)


class Arriving:
    """Is unpickled as what `function` makes of the arguments."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


class PipeSending(Stage):
    """Sends small batches inside their pickle."""

    layer = Layer.SENDING
    _is_small = True

    def fetch(self, reads: Reads, request: object, inner: Fetch) -> object:
        batch, content = inner(request), bytearray()

        def place(storage: torch.UntypedStorage) -> Part:
            if len(content) + storage.nbytes() > SMALL_BATCH:
                raise TooLarge
            content.extend(bytes_of(storage))
            return len(content) - storage.nbytes(), storage.nbytes()

        if self._is_small:
            self._is_small = False  # unless this one is too
            with suppress(Exception):  # torch says in its own way what is wrong with it
                packer = Packer(place)
                packer.dump(batch)
                self._is_small = True
                return Arriving(_from_pipe, packer.file.getvalue(), bytes(content))
        return batch


def _from_pipe(skeleton: bytes, content: bytes) -> object:
    whole = np.frombuffer(content, np.uint8)
    return unpack(skeleton, lambda start, length: storage_from(whole[start : start + length]))
