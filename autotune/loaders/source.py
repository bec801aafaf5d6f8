"""What the user handed over, as one thing that builds a loader for any settings."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from autotune.errors import TuneError, user_traceback
from autotune.loaders.rebuild import (
    PLAIN_CLASS,
    drop_shortcuts,
    holds_dataloader,
    inner_loader,
    is_dataloader,
    rebuild,
    settings_of,
)
from search_spaces.knobs import LOADER_KNOBS, Settings

FIRST_BATCH_SIZE = 32  # where the user has none


class Fixed(Enum):
    """Why a knob cannot be changed."""

    FACTORY = "the factory does not take it"
    BATCH_SAMPLER = "the loader's batch_sampler makes the batches"
    READY_BATCHES = "the loader has batch_size=None, so its dataset makes the batches"


@dataclass(frozen=True)
class Source:
    loader: object  # as given
    fixed: Mapping[str, Fixed]  # the knobs that cannot be changed, and why
    has_batch_size: bool = True  # False: there is none to keep
    factory: Callable[..., object] | None = None
    factory_batch_size: int | None = None  # for a factory that makes its own batch sampler

    @property
    def inner(self) -> DataLoader:
        return inner_loader(self.loader)

    @property
    def stream(self) -> bool:
        return isinstance(self.inner.dataset, IterableDataset)

    @property
    def given(self) -> Settings:
        settings = settings_of(self.loader)
        return settings.change(batch_size=settings.batch_size or self.factory_batch_size)

    def scale(self, settings: Settings) -> float:
        """How many times larger their batches are than the user's own."""
        return settings.size / self.given.size

    def build(self, settings: Settings) -> Any:
        if self.factory is None:
            return rebuild(self.loader, settings)
        named = inspect.signature(self.factory).parameters
        arguments = {
            knob: getattr(settings, knob)
            for knob in LOADER_KNOBS
            if knob not in self.fixed
            # **kwargs gets only what differs: the factory may set the rest itself.
            if knob in named or getattr(settings, knob) != getattr(self.given, knob)
        }
        loader = self.factory(**arguments)
        if (workers := inner_loader(loader).num_workers) != settings.num_workers:
            raise TuneError(
                f"The factory was asked for num_workers={settings.num_workers} and made a loader"
                f" with {workers}. Pass its arguments on to the DataLoader."
            )
        return loader


def open_source(source: Any, loader_kwargs: Mapping[str, Any] | None = None) -> Source:
    if not isinstance(loader_kwargs, Mapping | None):
        raise TuneError(
            f"loader_kwargs takes a dict of DataLoader arguments, not {loader_kwargs!r}."
        )
    if type(source) in (dict, list, tuple):
        members = source.values() if isinstance(source, dict) else source
        if any(map(is_dataloader, islice(members, 16))):
            raise TuneError(f"This {type(source).__name__} holds loaders. Tune one at a time.")
    is_indexed = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
    is_loader = not (is_indexed or isinstance(source, type | list)) and holds_dataloader(source)
    is_dataset = not is_loader and _is_dataset(source)
    if loader_kwargs is not None and not is_dataset:
        raise TuneError("loader_kwargs goes with a Dataset. Set them on your loader instead.")
    if is_loader:
        copy = rebuild(source, settings_of(source))
        if hasattr(type(inner_loader(source)), PLAIN_CLASS):  # its shortcuts are searched anew
            drop_shortcuts(inner_loader(source := copy))
        return Source(source, _fixed_by_loader(source))
    if is_dataset:
        return _from_dataset(source, dict(loader_kwargs or {}))
    if callable(source):
        return _from_factory(source)
    raise TuneError(
        "Expected a DataLoader, a Dataset or a function that returns a DataLoader,"
        f" not {type(source).__name__}."
    )


def _is_dataset(source: object) -> bool:
    indexable = hasattr(type(source), "__getitem__") and hasattr(type(source), "__len__")
    return isinstance(source, Dataset) or (indexable and not isinstance(source, str | bytes))


def _fixed_by_loader(loader: object) -> dict[str, Fixed]:
    inner = inner_loader(loader)
    if inner.batch_size is not None:
        return {}
    ready_made = inner.batch_sampler is None
    return {"batch_size": Fixed.READY_BATCHES if ready_made else Fixed.BATCH_SAMPLER}


def _from_dataset(dataset: Any, arguments: dict[str, Any]) -> Source:
    has_batch_size = bool(arguments.keys() & {"batch_size", "batch_sampler"})
    if not has_batch_size:
        arguments["batch_size"] = FIRST_BATCH_SIZE
    if not isinstance(dataset, IterableDataset):
        if hasattr(dataset, "__len__") and len(dataset) == 0:
            raise TuneError("The dataset is empty. Check its path and its filters.")
        if arguments.get("sampler") is None and arguments.get("batch_sampler") is None:
            arguments.setdefault("shuffle", True)
    try:
        loader = DataLoader(dataset, **arguments)
    except (TypeError, ValueError) as error:
        raise TuneError(f"Cannot build a DataLoader from this dataset: {error}") from None
    return Source(loader, _fixed_by_loader(loader), has_batch_size)


def _from_factory(factory: Callable[..., object]) -> Source:
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:
        raise TuneError(f"{factory!r} is not a function that returns a DataLoader.") from None
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    required = [
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    if unknown := [name for name in required if name not in LOADER_KNOBS]:
        raise TuneError(
            f"The factory needs {', '.join(unknown)}, which tuning cannot supply."
            " Bind that with functools.partial, or give it a default."
        )
    start = Settings(batch_size=FIRST_BATCH_SIZE)
    try:
        loader = factory(**{name: getattr(start, name) for name in required})
    except Exception as error:
        raise TuneError(f"The factory failed:\n{user_traceback(error)}") from None
    accepted = [knob for knob in LOADER_KNOBS if takes_any or knob in parameters]
    if not accepted and (holds_dataloader(loader) or _is_dataset(loader)):
        return open_source(loader)
    if not holds_dataloader(loader):
        raise TuneError(f"The factory returned {type(loader).__name__}, not a DataLoader.")
    fixed = {knob: Fixed.FACTORY for knob in LOADER_KNOBS if knob not in accepted}
    size = parameters["batch_size"].default if "batch_size" in parameters else None
    size = FIRST_BATCH_SIZE if "batch_size" in required else size
    if not isinstance(size, int):
        size = None
        fixed.update(_fixed_by_loader(loader))
    return Source(loader, fixed, "batch_size" not in required, factory, size)
