"""Whether a read may look again at what it gives to a transform."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from autotune.fast.deferred import Deferred
from autotune.loaders.batches import leaves
from autotune.loaders.reachable import is_users, reachable
from autotune.platform.bytecode import locals_used_later
from autotune.state.values import as_array, is_ordinary, is_plain


def may_be_used_again(arguments: list[object], outermost: CodeType) -> bool:
    """By the user's callers, as far up as that code."""
    later: list[object] = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not outermost:
        if is_users(frame.f_globals.get("__name__")):
            own = frame.f_locals
            later += [own[name] for name in locals_used_later(frame) if name in own]
        frame = frame.f_back
    given = [leaf for _, leaf in leaves(arguments) if not is_plain(leaf)]
    held = reachable(*later, opaque=(Deferred, type), depth=2)
    return any(_overlap(one, other) for other in held for one in given)


def _overlap(one: object, other: object) -> bool:
    memory = _memory_of(one), _memory_of(other)
    return one is other or (all(m is not None for m in memory) and np.may_share_memory(*memory))


def _memory_of(value: Any) -> np.ndarray | None:
    if issubclass(type(value), torch.Tensor):
        return as_array(value) if is_ordinary(value) else None
    return value if issubclass(type(value), np.ndarray) else None
