"""Gives a loader its shortcuts. Its dataset, sampler and collate_fn stay the user's own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from autotune.engine.passes import MakeIterator
from autotune.errors import TuneError
from autotune.fast.fast_reads import FastReads
from autotune.fast.options import FastOptions
from autotune.loaders import torch_internals
from autotune.loaders.accelerate import PASS_ON, pass_knobs_through_accelerate
from autotune.loaders.rebuild import PLAIN_CLASS, drop_shortcuts, inner_loader
from search_spaces.knobs import SAMPLE_KNOBS, Settings

NOT_STOCK = "the loader iterates in a way of its own"


def give_shortcuts(loader: Any, settings: Settings, reads: FastReads) -> None:
    """They live on a class of their own, so that a framework's rebuilt loader keeps them."""
    drop_shortcuts(inner := inner_loader(loader))
    if not any(settings.read_knobs):
        return
    if settings.changes_samples and not torch_internals.has_stock_iterator(inner):
        raise TuneError(
            f"sample_cache, read_threads and batched_reads cannot be used: {NOT_STOCK}."
        )
    base = type(inner)

    def make_iterator(self: DataLoader, usual: MakeIterator) -> Iterator[Any]:
        reads.begin_epoch(self, settings)
        iterator = reads.make_iterator(self, settings, usual)
        if self.persistent_workers and torch_internals.is_torchs(iterator):
            torch_internals.on_restart(iterator, reads.note_epoch)
        return iterator

    def __reduce_ex__(self: DataLoader, protocol: int) -> tuple[object, ...]:
        arguments = (base, vars(settings), tuple(reads.fast_options))
        return _unpickle, arguments, torch_internals.attributes_without_iterator(self)

    def pass_on(other: DataLoader) -> None:
        """One that iterates in a way of its own gets those that suit any loader."""
        off = () if torch_internals.has_stock_iterator(other) else SAMPLE_KNOBS
        give_shortcuts(other, settings.change(**{k: getattr(Settings, k) for k in off}), reads)

    members = {"__reduce_ex__": __reduce_ex__, PLAIN_CLASS: base, "_autotune_reads": reads}
    members[PASS_ON] = pass_on
    pass_knobs_through_accelerate()
    inner.__class__ = torch_internals.subclass_with_iterators(base, make_iterator, members)


def _unpickle(
    base: type[DataLoader], knobs: dict[str, Any], fast_options: tuple[Any, ...]
) -> DataLoader:
    """Saved pickles name this function: it must keep its place and its arguments."""
    loader = object.__new__(base)
    give_shortcuts(loader, Settings(**knobs), FastReads(FastOptions(*fast_options)))
    return loader
