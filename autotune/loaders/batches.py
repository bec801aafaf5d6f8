"""Looking inside a batch or a sample of any shape."""

import hashlib
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from autotune.loaders.torch_internals import sparse_values

Digest = dict[str, bytes]
_SCALARS = (str, bytes, int, float, type(None), np.generic)


def leaves(value: object, path: str = "", depth: int = 8) -> Iterator[tuple[str, object]]:
    """Each tensor, array or plain value, with the path that leads to it."""
    members: Iterable[tuple[object, object]] | None
    if isinstance(value, (torch.Tensor, np.ndarray, *_SCALARS)) or depth == 0:
        members = None
    elif isinstance(value, Mapping):
        members = value.items()
    elif isinstance(value, list) and len(value) > 16 and isinstance(value[0], _SCALARS):
        members = None  # token ids and the like are one value
    elif isinstance(value, list) and len(value) > 1 and all(type(v) is str for v in value):
        members = None
    elif isinstance(value, list | tuple):
        members = enumerate(value)
    elif hasattr(value, "tobytes") or callable(value):
        members = None
    else:
        members = getattr(value, "__dict__", {}).items() or None
    if members is None:
        yield path, value
        return
    for key, member in members:
        yield from leaves(member, f"{path}/{key}", depth - 1)


def tensors_in(batch: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(batch) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class BatchSize:
    bytes: int
    tensor_bytes: int
    tensors: int
    samples: int  # for a ready-made batch: the first dimension that its parts agree on, else 1


def size_of(batch: object) -> BatchSize:
    tensor_bytes = other_bytes = tensors = 0
    lengths = set()
    for _, leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor):
            tensors += 1
            dense = leaf.layout == torch.strided
            tensor_bytes += leaf.nbytes if dense else sparse_values(leaf).nbytes * 3
        elif isinstance(leaf, np.ndarray):
            other_bytes += leaf.nbytes
        elif isinstance(leaf, list):
            other_bytes += len(leaf) * (8 + sys.getsizeof(leaf[0] if leaf else 0))
        else:
            other_bytes += sys.getsizeof(leaf)
        if isinstance(leaf, torch.Tensor | np.ndarray) and not getattr(leaf, "is_nested", False):
            lengths.add(len(leaf) if leaf.ndim else 1)
        elif isinstance(leaf, list) and leaf and isinstance(leaf[0], str):
            lengths.add(len(leaf))
        elif isinstance(leaf, int | float):
            lengths.add(1)
    samples = max(1, lengths.pop()) if len(lengths) == 1 else 1
    return BatchSize(tensor_bytes + other_bytes, tensor_bytes, tensors, samples)


def digest(sample: object) -> Digest:
    """A short hash of each part of a sample, equal in any process for equal content."""
    return {
        path: hashlib.sha1(_content(leaf), usedforsecurity=False).digest()[:8]
        for path, leaf in leaves(sample)
    }


def _content(leaf: object) -> bytes | memoryview:
    try:
        if isinstance(leaf, torch.Tensor):
            flat = leaf.detach().cpu().to_dense().resolve_conj().reshape(-1).contiguous()
            return flat.view(torch.uint8).numpy().data
        if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            leaf = leaf.tolist()
        if hasattr(leaf, "tobytes"):
            return leaf.tobytes()
        if isinstance(leaf, bytes):
            return leaf
        return repr(leaf).encode() if isinstance(leaf, (list, *_SCALARS)) else pickle.dumps(leaf)
    except Exception:  # content that cannot be read is compared by its type alone
        return type(leaf).__name__.encode()
