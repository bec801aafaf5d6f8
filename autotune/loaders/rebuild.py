"""A loader with other settings and everything else the same.

The object is copied, not constructed again: a subclass's constructor may need arguments that it
never stored, or have side effects such as reseeding.
"""

import copy
import functools
import inspect
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from autotune.errors import TuneError
from autotune.loaders import torch_internals
from autotune.loaders.reachable import attributes_of
from search_spaces.knobs import KNOBS, LOADER_KNOBS, Settings

Loader = TypeVar("Loader")
ORIGINAL = "_autotune_original"
PLAIN_CLASS = "_autotune_plain"  # of a class that adds shortcuts to it
_KNOB_WORDS = {"batch_size": "batch", "num_workers": "worker", "prefetch_factor": "prefetch"}


def is_dataloader(value: object) -> bool:
    """Unlike isinstance, not fooled by wrappers that fake their `__class__`."""
    return issubclass(type(value), DataLoader)


def _members(holder: object) -> Any:
    """What is indexed to get at a wrapper's attributes, or at the stages of its pipeline."""
    return holder if type(holder) is list else attributes_of(holder)


def _path_to_inner(loader: Any, depth: int = 3) -> list[int | str] | None:
    """The keys that lead from a wrapper to its one DataLoader."""
    members = _members(loader)
    paths = [
        [key, *rest]
        for key, value in (enumerate(members[:16]) if members is loader else members.items())
        if depth and hasattr(type(value), "__iter__") and key != ORIGINAL
        if not (is_dataloader(loader) and key in _stock_attributes())
        if (rest := _path_to_inner(value, depth - 1)) is not None
    ]
    if len(paths) > 1:
        raise refusal(loader, "it holds several DataLoaders")
    return paths[0] if paths else [] if is_dataloader(loader) else None


def holds_dataloader(loader: object) -> bool:
    return _path_to_inner(loader) is not None


def inner_loader(loader: Any) -> DataLoader:
    """The DataLoader that does the work: `loader` itself, unless it wraps one."""
    path = _path_to_inner(loader)
    if path is None:
        raise TuneError(f"Expected a torch DataLoader, not {type(loader).__name__}.")
    for key in path:
        loader = _members(loader)[key]
    return loader


def settings_of(loader: object) -> Settings:
    inner = inner_loader(loader)
    values = {name: getattr(inner, name, getattr(Settings, name)) for name in LOADER_KNOBS}
    switches = {name: bool(v) for name, v in values.items() if KNOBS[name].lowest is None}
    return Settings().change(**values | switches)


def rebuild(loader: Loader, settings: Settings) -> Loader:
    """`loader` is left as it was, and shares its dataset, sampler and collate_fn with the copy."""
    old = settings_of(loader)
    changed = [knob for knob in _KNOB_WORDS if getattr(old, knob) != getattr(settings, knob)]
    outer = level = _copy(loader, old, changed)
    mirrors = []
    for key in _path_to_inner(loader) or ():
        members = _members(level)
        mirrors += [members] if not is_dataloader(level) and _has_stock_attributes(level) else []
        members[key] = level = _copy(members[key], old, changed)

    state = vars(level)
    if "batch_size" in changed:
        if old.batch_size is None:
            raise TuneError(
                f"Cannot set batch_size={settings.batch_size}: this loader's batches come from its"
                " batch_sampler or its dataset. Set the size there, or tune a factory."
            )
        state["batch_sampler"] = copy.copy(state["batch_sampler"])
        state["batch_sampler"].batch_size = settings.batch_size
    state.update({knob: getattr(settings, knob) for knob in LOADER_KNOBS})
    torch_internals.set_persistent_iterator(level, None)  # its workers stay with the original
    if settings.num_workers == 0:
        torch_internals.drop_worker_options(level)
    for mirror in mirrors:
        mirror.update({name: state[name] for name in _stock_attributes() & state.keys()})
    return outer


@functools.cache
def _stock_attributes() -> frozenset[str]:
    loader = object.__new__(DataLoader)
    inspect.unwrap(DataLoader.__init__)(loader, [])  # past the hooks of `run` and of Lightning
    return frozenset(vars(loader))


def _has_stock_attributes(loader: object) -> bool:
    """A DataLoader, or a wrapper that has copied all the attributes of one, as Fabric's does."""
    return is_dataloader(loader) or _stock_attributes() <= attributes_of(loader).keys()


def _copy(loader: object, old: Settings, changed: list[str]) -> Any:
    if type(loader) is list:
        return list(loader)
    stock = _stock_attributes() if _has_stock_attributes(loader) else ()
    for name, value in vars(loader).items():
        if name in stock:
            continue
        if hasattr(type(value), "__next__"):
            raise refusal(loader, f"it keeps a running iterator in `{name}`")
        for knob in changed if type(value) is int else ():
            same_size = knob == "batch_size" and value == old.batch_size and value > 1
            if same_size or (_KNOB_WORDS[knob] in name and value == getattr(old, knob) != 0):
                raise refusal(loader, f"its `{name}` seems to repeat {knob}")
    kind: type = type(loader)
    twin: Any = object.__new__(_without_finaliser(kind))
    if hasattr(kind, "__del__"):
        vars(twin)[ORIGINAL] = (loader,)  # finalised once, when the last copy is gone
    for name, value in vars(loader).items():
        is_own_method = inspect.ismethod(value) and value.__self__ is loader
        vars(twin)[name] = value.__func__.__get__(twin) if is_own_method else value
    return twin


@functools.cache
def _without_finaliser(kind: type) -> type:
    if not hasattr(kind, "__del__"):
        return kind
    return type(kind.__name__, (kind,), {"__del__": lambda self: None})


def drop_shortcuts(loader: DataLoader) -> None:
    loader.__class__ = vars(type(loader)).get(PLAIN_CLASS, type(loader))


def stock_copy(loader: DataLoader) -> DataLoader:
    """A plain DataLoader over the same data, with nothing that a subclass has added."""
    twin = object.__new__(DataLoader)
    vars(twin).update({name: getattr(loader, name) for name in _stock_attributes()})
    torch_internals.set_persistent_iterator(twin, None)
    return twin


def refusal(loader: object, reason: str) -> TuneError:
    name = type(loader).__name__
    return TuneError(
        f"Cannot rebuild this {name} with other settings: {reason}. Pass a factory instead:\n\n"
        "    def make_loader(num_workers=0, prefetch_factor=None, pin_memory=False):\n"
        f"        return {name}(..., num_workers=num_workers,\n"
        "                      prefetch_factor=prefetch_factor, pin_memory=pin_memory)\n\n"
        "    autotune.tune(make_loader, step)"
    )


def has_wrapper(loader: object) -> bool:
    """Whether batches pass through code of its own, between torch's iterator and the loop."""
    inner = inner_loader(loader)
    is_own = inner is not loader or type(inner).__iter__ is not DataLoader.__iter__
    return is_own and not keeps_an_iterator(loader)


def wrappers_own(loader: Any) -> list[object]:
    """What its wrappers or its subclass hold, apart from the data."""
    levels = [loader]
    for key in _path_to_inner(loader) or ():
        levels.append(_members(levels[-1])[key])
    stock = (vars(levels[-1]).get(name) for name in _stock_attributes())
    not_own = set(map(id, (*levels, *stock)))
    held = (value for level in levels for value in attributes_of(level).values())
    return [value for value in held if id(value) not in not_own]


def keeps_an_iterator(loader: object) -> bool:
    """Whether it made its iterator as it was built, to keep the workers for all epochs."""
    inner = inner_loader(loader)
    own = (value for name, value in vars(inner).items() if name not in _stock_attributes())
    return any(hasattr(type(value), "__next__") for value in own)


def is_stateful(loader: object) -> bool:
    """Whether it can be checkpointed mid-epoch, as torchdata's StatefulDataLoader can."""
    return hasattr(type(inner_loader(loader)), "state_dict")
