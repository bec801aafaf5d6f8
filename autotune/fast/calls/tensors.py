"""Tensors as the inputs and results of calls."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from autotune.fast.calls.answers import Packed, Source, content
from autotune.loaders.torch_internals import is_plain_tensor
from autotune.state.values import as_array, tensor_of

MOST_SPARE = 1.1  # times a result's bytes, that the storage of which it is a view may have


def tensor_content(tensor: Any) -> Source | None:
    is_known = is_plain_tensor(tensor) and tensor.is_contiguous() and tensor.numel()
    return content(as_array(tensor)) if is_known and _has_a_numpy_type(tensor) else None


def packed_tensor(tensor: Any) -> Packed | None:
    """With its layout: an image's channels usually lie last in memory."""
    if not (is_plain_tensor(tensor) and _has_a_numpy_type(tensor)):
        return None
    if not 0 < (stored := tensor.untyped_storage().nbytes()) <= MOST_SPARE * tensor.nbytes:
        return None
    whole = tensor.as_strided((stored // tensor.element_size(),), (1,), 0)
    return as_array(whole), (tensor.shape, tensor.stride(), tensor.storage_offset())


def unpacked_tensor(array: np.ndarray, layout: Any) -> torch.Tensor:
    return tensor_of(array).as_strided_(*layout)


def _has_a_numpy_type(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.dtype in (torch.half, torch.float, torch.double)
