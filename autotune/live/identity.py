"""Tells a program's loaders apart, also where it builds them anew each epoch."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.live.run_directory import Role
from autotune.loaders.describe import is_shuffled, length_of
from autotune.loaders.reachable import is_users
from autotune.loaders.rebuild import settings_of

_SITE = "_autotune_site"


def note_site(loader: DataLoader) -> None:
    """As it is built: the innermost line of the user's own code."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module != "sitecustomize" and is_users(module):
            break
        frame = frame.f_back
    vars(loader)[_SITE] = (frame.f_code.co_filename, frame.f_lineno) if frame else None


def site_of(loader: DataLoader) -> tuple[str, int] | None:
    return vars(loader).get(_SITE)


def identity_of(loader: DataLoader) -> str:
    """The same in every run of the program. One line may build several loaders."""
    size = (length_of(loader.dataset) or 0).bit_length()
    kinds = type(loader).__qualname__, type(loader.dataset).__qualname__
    return repr((site_of(loader), kinds, size, is_shuffled(loader), settings_of(loader)))


def place_of(loader: DataLoader) -> object:
    """The same for loaders of which one replaces the other."""
    return site_of(loader), is_shuffled(loader), torch.is_grad_enabled()


def role_of(loader: DataLoader) -> Role:
    """As a pass over it begins."""
    return Role(torch.is_grad_enabled(), is_shuffled(loader), length_of(loader.dataset) or 0)


class Rebuilds:
    """Whether the program has built the loader, or its dataset, anew for a pass."""

    def __init__(self) -> None:
        self.loader = self.dataset = False
        self._last: weakref.ref[DataLoader] | None = None
        self._known: weakref.WeakValueDictionary[int, DataLoader] = weakref.WeakValueDictionary()
        self._dataset = 0
        self._is_open: Callable[[], Any] = lambda: None

    def note(self, loader: DataLoader, is_open: Callable[[], bool]) -> None:
        """As a pass begins. `is_open` is a method of its iterator."""
        if self._last:
            self.loader = id(loader) not in self._known  # several from one line may take turns
            self.dataset |= self._dataset != id(loader.dataset)
        self._last, self._dataset = weakref.ref(loader), id(loader.dataset)
        self._known[id(loader)] = loader
        self._is_open = weakref.WeakMethod(is_open)

    @property
    def is_dropped(self) -> bool:
        """Whether the program has let go of every loader and pass so far."""
        return not (self._known or self._is_open())

    def is_the_last(self, loader: DataLoader) -> bool:
        return self._last is not None and self._last() is loader

    def is_busy_without(self, loader: DataLoader) -> bool:
        """Whether a pass over another loader is under way, as with `zip`."""
        is_open = self._is_open()
        return bool(is_open and is_open() and not self.is_the_last(loader))
