"""Facts about a loader that need no sample to be read."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, Subset

from autotune.loaders.reachable import attributes_of, reachable
from autotune.loaders.rebuild import inner_loader
from autotune.loaders.torch_internals import stages_of
from autotune.schema.records import Fingerprint

TRANSFORM_WORDS = ("transform", "augment", "preprocess")  # in the name of an attribute
Slot = tuple[object, Callable[[object], None]]  # a transform, and how to put another in its place


def describe(loader: object) -> Fingerprint:
    """The loader's half of a fingerprint."""
    inner = inner_loader(loader)
    names = (name_of(transform) for transform, _ in transforms_of(inner.dataset))
    return Fingerprint(
        start_method=start_method(inner),
        batch_size=inner.batch_size,
        dataset="/".join(dict.fromkeys(type(d).__name__ for d in datasets_in(inner.dataset))),
        dataset_length=length_of(inner.dataset),
        transforms=tuple(dict.fromkeys(names)),
    )


def start_method(loader: DataLoader | None = None) -> str:
    """How workers will be started. Unlike `get_start_method()`, this does not fix the default."""
    context = getattr(loader, "multiprocessing_context", None)
    if context is not None:
        return context.get_start_method()
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # a plain loop never asks, so any error may hide here
        return None


def name_of(function: object) -> str:
    with suppress(Exception):  # a proxy may answer to any name, or raise
        inner = getattr(function, "func", function)
        if type(name := getattr(inner, "__name__", type(inner).__name__)) is str:
            return name
    return type(function).__name__


def datasets_in(dataset: object, depth: int = 6, seen: set[int] | None = None) -> Iterator[object]:
    """The dataset and those that it wraps, as Subset and ConcatDataset do."""
    seen = {id(dataset)} if seen is None else seen
    yield dataset
    for name, value in attributes_of(dataset).items() if depth else ():
        for member in value[:64] if name == "datasets" and type(value) is list else [value]:
            kind = type(member)
            readable = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
            named = "dataset" in str(name) or "Dataset" in str(kind.__mro__)
            if readable and named and kind.__dictoffset__ and id(member) not in seen:
                seen.add(id(member))
                yield from datasets_in(member, depth - 1, seen)


def transforms_of(dataset: object) -> Iterator[Slot]:
    """Each stage of each Compose-like pipeline, and each transform that stands alone."""
    for holder in datasets_in(dataset):
        yield from _stages_in(attributes_of(holder))


def all_transforms_of(dataset: object) -> list[Slot]:
    """Also those of pipelines that it reaches in any other way: through its class, a dict, a
    closure or a global. Fingerprints keep to `transforms_of`, as saved ones do."""
    slots = list(transforms_of(dataset))
    for value in reachable(dataset, width=16):
        if not issubclass(type(value), type) and (stages := _stages(value)) is not None:
            keys = list(stages) if isinstance(stages, dict) else range(len(stages))
            slots += (slot for key in keys for slot in _expand(stages, key, depth=4))
    return list({id(transform): (transform, put) for transform, put in slots[::-1]}.values())[::-1]


def reads_whole_batches(dataset: object) -> bool:
    """Whether one read fetches many samples, so that a batch costs less than its samples."""
    kinds = (type(one) for one in datasets_in(dataset) if not isinstance(one, Subset))
    return any(hasattr(kind, "__getitems__") for kind in kinds)


def _stages_in(attributes: dict[str, object], depth: int = 4) -> Iterator[Slot]:
    for name, value in list(attributes.items()):
        named = any(word in str(name) for word in TRANSFORM_WORDS)
        if _stages(value) is not None or (named and callable(value)):
            yield from _expand(attributes, name, depth)
        elif named and type(value) is list and all(map(callable, value[:64])):
            for index in range(len(value)):
                yield from _expand(value, index, depth)


def _stages(pipeline: Any) -> list | dict | None:
    """The list or dict that holds a pipeline's stages, or None for any other object."""
    if issubclass(type(pipeline), nn.Sequential):
        return stages_of(pipeline)
    attributes = attributes_of(pipeline) if callable(pipeline) else {}
    for value in attributes.values():
        if type(value) is list and value and all(map(callable, value[:64])):
            return value
    return None


def _expand(holder: Any, key: int | str, depth: int) -> Iterator[Slot]:
    transform = holder[key]
    stages = _stages(transform) if depth else None
    if stages is not None:
        for inner in list(stages) if isinstance(stages, dict) else range(len(stages)):
            yield from _expand(stages, inner, depth - 1)
    elif type(transform).__name__ != "StandardTransform":  # torchvision's alias for the other two
        yield transform, lambda other: holder.__setitem__(key, other)


def is_shuffled(loader: DataLoader) -> bool:
    """By its samplers, which frameworks wrap in their own."""
    for sampler in reachable(loader.sampler, loader.batch_sampler, opaque=(Dataset, type), depth=3):
        named = "Random" in type(sampler).__name__ and hasattr(type(sampler), "__iter__")
        if named or (
            issubclass(type(sampler), Sampler) and attributes_of(sampler).get("shuffle") is True
        ):
            return True
    return False
