"""Every use of a name that torch keeps private. A test checks each against the installed torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import fetch, pin_memory, signal_handling, worker

Fetch = Callable[[object, object], object]  # a fetcher and indices in, a batch out

pin_batch = pin_memory.pin_memory
map_leaves = _pytree.tree_map


def index_sampler(loader: DataLoader) -> Iterable[Any]:
    """The batch sampler if there is one, else the sampler."""
    return loader._index_sampler


def persistent_iterator(loader: DataLoader) -> object:
    return loader._iterator


def set_persistent_iterator(loader: DataLoader, iterator: object) -> None:
    vars(loader)["_iterator"] = iterator


def attributes_without_iterator(loader: DataLoader) -> dict[str, object]:
    return {**vars(loader), "_iterator": None}


def drop_worker_options(loader: DataLoader) -> None:
    """torch refuses these two without workers."""
    vars(loader).update(timeout=0, _DataLoader__multiprocessing_context=None)


def stock_iterator(loader: DataLoader) -> Iterator[Any]:
    """Past a subclass's `__iter__`, and the hook of `autotune run`."""
    return DataLoader._get_iterator(loader)


def has_stock_iterator(loader: DataLoader) -> bool:
    return type(loader)._get_iterator is DataLoader._get_iterator


def bypasses_stock_iteration(kind: type) -> bool:
    """Whether iterating this subclass never reaches `DataLoader.__iter__`."""
    return {"__iter__", "_get_iterator"} <= vars(kind).keys()


def intercept_iterators(
    loader: DataLoader, make: Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]
) -> None:
    """`make` is called for each new iterator, with the function that would have made it."""
    usual = loader._get_iterator
    vars(loader)["_get_iterator"] = lambda: make(usual)


def is_intercepted(loader: DataLoader) -> bool:
    return "_get_iterator" in vars(loader)


class Restartable:
    """An iterator that a loader with persistent workers can keep in place of torch's."""

    def restart(self, loader: DataLoader) -> None:
        raise NotImplementedError

    def _reset(self, loader: DataLoader) -> None:
        self.restart(loader)


def restart_iterator(iterator: object, loader: DataLoader) -> None:
    iterator._reset(loader)  # type: ignore[attr-defined]


def workers_of(iterator: object) -> list[BaseProcess]:
    return getattr(iterator, "_workers", [])


def shut_down_workers(iterator: object) -> None:
    iterator._shutdown_workers()  # type: ignore[attr-defined]


def ignore_worker_deaths(iterator: object) -> None:
    """Until the next batch is asked for. torch would raise wherever the main thread is."""
    if getattr(iterator, "_worker_pids_set", False):
        vars(iterator)["_worker_pids_set"] = False
        signal_handling._remove_worker_pids(id(iterator))


def raise_on_worker_deaths() -> None:
    """Install torch's SIGCHLD handler, even if the process that this one forked from had."""
    signal_handling._SIGCHLD_handler_set = False
    signal_handling._set_SIGCHLD_handler()


def uncollated_reader(dataset: Dataset, batched: bool) -> Callable[[Any], Any]:
    """Reads indices as a worker does, through `__getitems__` where there is one."""
    return fetch._MapDatasetFetcher(dataset, batched, lambda data: data, False).fetch


def wrap_fetches(wrap: Callable[[Fetch], Fetch]) -> None:
    """For every loader of this process, which must be a worker."""
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = wrap(fetcher.fetch)  # type: ignore[method-assign, arg-type]


def worker_info() -> worker.WorkerInfo:
    """In a worker."""
    assert worker._worker_info
    return worker._worker_info


def set_worker_info(info: worker.WorkerInfo) -> None:
    worker._worker_info = info


def own_tensors(module: nn.Module) -> list[torch.Tensor | None]:
    """Its parameters and buffers. FSDP and others override the public ways to list them."""
    return [*module._parameters.values(), *module._buffers.values()]


def stages_of(pipeline: nn.Sequential) -> dict[str, nn.Module]:
    return pipeline._modules


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """`values()` would need the tensor sorted first."""
    return tensor.to_sparse_coo()._values()


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()
