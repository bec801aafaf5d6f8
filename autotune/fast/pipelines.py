"""A dataset's transform pipelines, and standing in for what a read calls."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from autotune.loaders.describe import TRANSFORM_WORDS, datasets_in
from autotune.loaders.patches import Patch, class_slot, item_slot, patched, to
from autotune.loaders.reachable import attributes_of, reachable

StandIn = Callable[[int, Callable[..., Any], tuple[Any, ...], dict[str, Any]], object]


class _Chain:
    """A list of transforms that a read goes through by itself."""

    def __init__(self, transforms: list[Any]) -> None:
        self.transforms = transforms

    def __call__(self, sample: object) -> object:
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Site(NamedTuple):
    """Something that a read calls: an attribute of `holder`, which may be `__call__`."""

    holder: Any
    name: str

    @property
    def function(self) -> Any:
        value = self.holder if self.name == "__call__" else getattr(self.holder, self.name)
        return _Chain(value) if type(value) is list else value


def pipelines_of(dataset: object) -> list[Site]:
    """Every Compose-like object within reach, and each transform that stands alone."""
    found = reachable(dataset, width=16)
    sites = [Site(v, "__call__") for v in found if not issubclass(type(v), type) and stages_of(v)]
    for holder in datasets_in(dataset):
        for name, value in attributes_of(holder).items():
            words = f"{name} {type(value).__module__}"
            is_named = any(w in words for w in TRANSFORM_WORDS) or name in (
                "aug",
                "tf",
                "tfm",
                "tfms",
            )
            if is_named and type(value) is list and stages_of(_Chain(value)):
                sites.append(Site(holder, name))
            elif is_named and callable(value):
                is_object = isinstance(
                    inspect.getattr_static(type(value), "__call__"), FunctionType
                )
                # torchvision's `transforms` only calls the other two.
                if not stages_of(value) and type(value).__name__ != "StandardTransform":
                    sites.append(Site(value, "__call__") if is_object else Site(holder, name))
    return sites


def _stage_attribute(pipeline: object) -> str | None:
    for name, value in attributes_of(pipeline).items() if callable(pipeline) else ():
        if type(value) in (list, tuple) and value and all(map(callable, value[:64])):
            return name if type(pipeline) is not FunctionType else None
    return None


def stages_of(pipeline: Any) -> Sequence[Any]:
    if issubclass(type(pipeline), nn.Sequential):
        return list(pipeline)
    name = _stage_attribute(pipeline)
    return attributes_of(pipeline)[name] if name else ()


def part_of(pipeline: Any, stages: slice) -> Any:
    """The same pipeline with only those stages."""
    if issubclass(type(pipeline), nn.Sequential):
        return pipeline[stages]
    twin, name = copy.copy(pipeline), _stage_attribute(pipeline)
    vars(twin)[name] = vars(pipeline)[name][stages]
    return twin


@contextmanager
def standing_in(sites: Sequence[Site], stand_in: StandIn) -> Iterator[None]:
    """`stand_in` gets the site's number, what was to be called, and the arguments. A method is
    replaced on its class, since Python looks for `__call__` only there."""
    patches: list[Patch] = []
    methods: dict[tuple[type, str], dict[int, int]] = {}
    for number, (holder, name) in enumerate(sites):
        if issubclass(type(holder), type):  # a static method
            function = _function(stand_in, number, sites[number].function)
            patches.append(to(class_slot(holder, name), staticmethod(function)))
        elif name in (own := attributes_of(holder)) and name != "__call__":
            function = _function(stand_in, number, sites[number].function)
            patches.append(
                to(item_slot(own, name), [function] if type(own[name]) is list else function)
            )
        else:
            methods.setdefault((type(holder), name), {})[id(holder)] = number
    for (kind, name), numbers in methods.items():
        patches.append(to(class_slot(kind, name), _method(stand_in, numbers, getattr(kind, name))))
    with patched(patches):
        yield


def _function(stand_in: StandIn, number: int, usual: Any) -> Callable[..., object]:
    def function(*arguments: object, **named: object) -> object:
        return stand_in(number, usual, arguments, named)

    return wraps(usual)(function) if type(usual) is FunctionType else function


def _method(stand_in: StandIn, numbers: dict[int, int], usual: Any) -> Callable[..., object]:
    def method(self: object, /, *arguments: object, **named: object) -> object:
        if id(self) not in numbers:
            return usual(self, *arguments, **named)
        return stand_in(numbers[id(self)], usual.__get__(self), arguments, named)

    return method
