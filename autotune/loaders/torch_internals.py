"""Every use of a name that torch keeps private. A test checks each against the installed torch."""

from __future__ import annotations

import functools
import inspect
import os
import random
import select
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import process
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.data import DataLoader, Dataset, dataloader
from torch.utils.data._utils import collate, fetch, pin_memory, signal_handling, worker

# Gets a fetcher, which has `dataset` and `collate_fn`; the indices; and what would read them.
Around = Callable[[Any, Any, Callable[[Any], object]], object]

FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")  # attributes of a module

# The modules of StatefulDataLoader, which has copies of torch's iterators and worker loop.
_TORCHDATA_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
_TORCHDATA_WORKER = "torchdata.stateful_dataloader.worker"

COLLATE_FUNCTIONS = collate.default_collate_fn_map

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


def set_worker_context(loader: DataLoader, context: object) -> None:
    """Also on a loader that has no workers yet."""
    vars(loader)["_DataLoader__multiprocessing_context"] = context


def drop_worker_options(loader: DataLoader) -> None:
    """torch refuses these two without workers."""
    vars(loader).update(timeout=0, _DataLoader__multiprocessing_context=None)


def stock_iterator(loader: DataLoader) -> Iterator[Any]:
    """Past a subclass's `__iter__`, and the hook of `autotune run`."""
    return inspect.unwrap(DataLoader._get_iterator)(loader)


class WatchedIterator(dataloader._MultiProcessingDataLoaderIter):
    """torch's iterator over workers. It calls `on_wait` with the seconds that it has waited for a
    batch, and `around_shutdown` with the workers' ids and the function that ends them."""

    POLL_SECONDS = 0.25
    on_wait: Callable[[list[int], float], None] = staticmethod(lambda pids, waited: None)
    around_shutdown: Callable[[list[int], Callable[[], None]], None] = staticmethod(
        lambda pids, shut_down: shut_down()
    )

    def __init__(
        self,
        loader: DataLoader,
        on_wait: Callable[[list[int], float], None],
        around_shutdown: Callable[[list[int], Callable[[], None]], None],
    ) -> None:
        self.on_wait, self.around_shutdown = on_wait, around_shutdown
        super().__init__(loader)
        self.end_reads_from_the_dead()

    def end_reads_from_the_dead(self) -> None:
        """A worker that is killed as it sends a batch leaves half of it in the pipe, and torch
        would wait for the rest."""
        pipe, workers = vars(self._worker_result_queue)["_reader"], self._workers

        def read(descriptor: int, count: int) -> bytes:
            poll = select.poll()
            poll.register(descriptor, select.POLLIN)
            while not poll.poll(1000 * WatchedIterator.POLL_SECONDS):
                if any(one.exitcode for one in workers):
                    raise EOFError("a worker ended as it sent its batch")
            return os.read(descriptor, count)

        if hasattr(pipe, "_recv"):  # Windows delivers whole messages
            receive = weakref.WeakMethod(pipe._recv)
            pipe._recv = lambda size: receive()(size, read)  # type: ignore[misc]

    def _get_data(self) -> object:
        waited = 0.0
        while not (outcome := self._try_get_data(self.POLL_SECONDS))[0]:
            waited += self.POLL_SECONDS
            if self._pin_memory and not self._pin_memory_thread.is_alive():
                raise RuntimeError("Pin memory thread exited unexpectedly")
            if 0 < self._timeout <= waited:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            self.on_wait([w.pid for w in self._workers if w.pid], waited)
        return outcome[1]

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """As Python ends, this module's names may be gone."""
        if not (is_finalizing() or getattr(self, "_shutdown", True)):
            pids = [w.pid for w in self._workers if w.pid]
            self.around_shutdown(pids, super()._shutdown_workers)


def watch_for_deaths(iterator: object) -> None:
    """With a timeout, torch's own iterator looks at its workers only when that has run out."""
    if type(own := _torchs(iterator)) is dataloader._MultiProcessingDataLoaderIter:
        own.__class__ = WatchedIterator
        own.end_reads_from_the_dead()  # type: ignore[attr-defined]


def has_stock_iterator(loader: DataLoader) -> bool:
    names = ("_get_iterator", "_index_sampler", "_auto_collation")
    own, stock = (
        [inspect.unwrap(getattr(kind, n)) for n in names] for kind in (type(loader), DataLoader)
    )
    return own == stock


def bypasses_stock_iteration(kind: type) -> bool:
    """Whether iterating this subclass never reaches `DataLoader.__iter__`."""
    return {"__iter__", "_get_iterator"} <= vars(kind).keys()


def intercept_iterators(
    loader: DataLoader, make: Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]
) -> None:
    """`make` is called for each new iterator, with the function that would have made it."""
    usual = loader._get_iterator
    vars(loader)["_get_iterator"] = lambda: make(usual)


@contextmanager
def intercepting_all_iterators(
    make: Callable[[DataLoader, Callable[[], Iterator[Any]]], Iterator[Any]],
) -> Iterator[None]:
    """The same for every loader, for one that makes its iterator while it is being built."""
    usual = DataLoader._get_iterator
    DataLoader._get_iterator = lambda self: make(self, lambda: usual(self))  # type: ignore[method-assign, assignment, return-value]
    try:
        yield
    finally:
        DataLoader._get_iterator = usual  # type: ignore[method-assign]


def subclass_with_iterators(
    base: type[DataLoader],
    make: Callable[[DataLoader, Callable[[DataLoader], Iterator[Any]]], Iterator[Any]],
    members: dict[str, object],
) -> type[DataLoader]:
    """The same for every loader of a new class."""

    @functools.wraps(base._get_iterator)
    def _get_iterator(self: DataLoader) -> Iterator[Any]:
        return make(self, base._get_iterator)

    return type(base.__name__, (base,), {**members, "_get_iterator": _get_iterator})


def hook_all_iterators(
    kind: Any, make: Callable[[DataLoader, Callable[[DataLoader], Iterator[Any]]], Iterator[Any]]
) -> None:
    """For good, and for every loader: also one that never calls `DataLoader.__iter__`."""
    usual = kind._get_iterator
    kind._get_iterator = functools.wraps(usual)(lambda self: make(self, usual))


def fetching_through(iterator: Any, around: Around) -> Iterator[Any]:
    """For one with no workers."""
    iterator._dataset_fetcher = _FetcherAround(iterator._dataset_fetcher, around)
    return iterator


class _FetcherAround:
    """torchdata saves and restores a stream's position through the attributes of torch's."""

    def __init__(self, own: Any, around: Around) -> None:
        vars(self).update(own=own, fetch=lambda index: around(own, index, own.fetch))

    def __getattr__(self, name: str) -> object:
        return getattr(self.own, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.own, name, value)


def has_torchs_fetcher(iterator: object) -> bool:
    return is_torchs(iterator) or type(iterator).__module__ == _TORCHDATA_LOADER


def torchdatas_class_of(loader: DataLoader) -> type | None:
    return next((k for k in type(loader).__mro__ if k.__module__ == _TORCHDATA_LOADER), None)


def on_restart(iterator: Any, call: Callable[[], None]) -> None:
    """As persistent workers begin another epoch."""
    reset = weakref.WeakMethod(iterator._reset)  # a cycle would keep the workers alive

    def _reset(*arguments: object, **named: object) -> None:
        call()
        reset()(*arguments, **named)  # type: ignore[misc]

    iterator._reset = _reset


def intercept_batches(take: Callable[[object, Callable[[], object]], object]) -> None:
    """For good, and for all of torch's iterators: `take` gets each, and what gives its batch."""
    usual = dataloader._BaseDataLoaderIter.__next__
    dataloader._BaseDataLoaderIter.__next__ = lambda self: take(self, usual.__get__(self))  # type: ignore[method-assign]


def is_torchs(iterator: object) -> bool:
    return type(iterator).__module__ in (dataloader.__name__, __name__)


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


def disown_in_forks(iterator: object) -> None:
    """A fork that dropped it would end the workers of this process."""
    _disowned.add(_torchs(iterator))


def _disown() -> None:
    for iterator in list(_disowned):
        vars(iterator)["_shutdown"] = True


_disowned: weakref.WeakSet[object] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def ignore_worker_deaths(iterator: object) -> None:
    """Until the next batch is asked for. torch would raise wherever the main thread is."""
    if getattr(iterator, "_worker_pids_set", False):
        vars(own := _torchs(iterator))["_worker_pids_set"] = False
        signal_handling._remove_worker_pids(id(own))


def hide_workers(iterator: Any) -> Callable[[], None]:
    """From a program that kills or joins its children. The result shows them again."""
    workers, were_watched, key = workers_of(iterator), iterator._worker_pids_set, id(iterator)
    own = weakref.ref(iterator)
    ignore_worker_deaths(iterator)
    listed = vars(process)["_children"].intersection(workers)  # which added workers never are
    vars(process)["_children"].difference_update(listed)

    def show() -> None:
        vars(process)["_children"].update(listed)
        if were_watched:
            signal_handling._set_worker_pids(key, tuple(one.pid or 0 for one in workers))
            vars(own())["_worker_pids_set"] = True

    return show


def raise_on_worker_deaths() -> None:
    """Install torch's SIGCHLD handler, even if the process that this one forked from had."""
    signal_handling._SIGCHLD_handler_set = False
    signal_handling._set_SIGCHLD_handler()


def uncollated_reader(dataset: Dataset, batched: bool) -> Callable[[Any], Any]:
    """Reads indices as a worker does, through `__getitems__` where there is one."""
    return fetch._MapDatasetFetcher(dataset, batched, lambda data: data, False).fetch


def fetcher_of(loader: DataLoader) -> Any:
    """Its `fetch` reads and collates what the sampler yields, as a worker does."""
    batched = loader.batch_sampler is not None
    return fetch._MapDatasetFetcher(loader.dataset, batched, loader.collate_fn, False)


def fetch_in_worker_through(around: Around, resume: Callable[[], bool]) -> None:
    """For this worker's own batches, and not for a loader that its dataset runs. `resume` is
    called as the worker is told to, and says whether a pass follows."""
    create, is_first = inspect.unwrap(dataloader._DatasetKind.create_fetcher), True

    @functools.wraps(create)
    def create_fetcher(*arguments: Any) -> object:
        nonlocal is_first
        # A profiler may have wrapped torch's loop, or put a copy in its place.
        caller, loop = sys._getframe(1), getattr(worker._worker_loop, "__code__", None)
        is_a_loop = caller.f_globals.get("__name__") in (worker.__name__, _TORCHDATA_WORKER)
        if not is_a_loop and caller.f_code is not loop:
            return create(*arguments)
        follows, is_first = is_first or resume(), False
        own: Any = create(*arguments) if follows else None
        return _FetcherAround(own, around)

    dataloader._DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]


def resume_workers(iterator: Any, times: int) -> None:
    """Drops what they have queued, and waits until each has said so that often."""
    for queue in iterator._index_queues * times:
        queue.put(worker._ResumeIteration(None))
    left = times * len(iterator._index_queues)
    while left:
        left -= isinstance(iterator._get_data()[0], worker._ResumeIteration)


def begin_as_a_new_iterator(iterator: Any, loader: DataLoader) -> int:
    """Uses the sampler and the generator as torch does for one. Returns the workers' base seed."""
    iterator._index_sampler = loader._index_sampler
    iter(loader._index_sampler)
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))


def seed_as_a_new_worker(base_seed: int) -> None:
    info = worker_info()
    random.seed(seed := base_seed + info.id)
    torch.manual_seed(seed)
    np.random.seed(worker._generate_state(base_seed, info.id))
    pose_as_worker(info.id, info.num_workers, seed, info.dataset)


class AroundIterator(Iterator[Any]):
    """Stands for one of torch's iterators, whose workers the functions here find through it."""

    inner: Any

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)


def as_ended(iterator: object) -> Any:
    """What a program would find in torch's iterator after its last batch. It holds no worker."""
    own, twin = _torchs(iterator), object.__new__(dataloader._MultiProcessingDataLoaderIter)
    plain = {name: v for name, v in vars(own).items() if isinstance(v, int | float | str | None)}
    vars(twin).update(plain, _workers=[], _shutdown=True, _worker_pids_set=False)
    return twin


def _torchs(iterator: object) -> Any:
    return iterator.inner if isinstance(iterator, AroundIterator) else iterator


def has_workers(iterator: object) -> bool:
    """Whether it has some that were not told to end."""
    return bool(workers_of(iterator)) and not getattr(iterator, "_shutdown", True)


def is_plain_tensor(value: Any) -> bool:
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
        return False
    is_special = value.is_nested or value.is_quantized or value.is_conj() or value.is_neg()
    return not (is_special or value.requires_grad)


def worker_info() -> worker.WorkerInfo:
    """In a worker."""
    assert worker._worker_info
    return worker._worker_info


def set_worker_info(info: worker.WorkerInfo) -> None:
    worker._worker_info = info


def pose_as_worker(number: int, workers: int, seed: int, dataset: Dataset) -> None:
    set_worker_info(worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset))


def writes_to(tensor: torch.Tensor) -> int:
    """Counts the in-place operations on it and its views."""
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(stage: object) -> bool:
    """Whether calling it runs more than its own code."""
    if not isinstance(stage, nn.Module):
        return False
    return any((*global_hooks(), *(getattr(stage, name) for name in FORWARD_HOOKS)))


def global_hooks() -> tuple[object, ...]:
    return nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


def is_compiled(value: object) -> bool:
    """A function from `torch.compile`. A compiled module holds one."""
    return type(value) is FunctionType and "_torchdynamo_orig_callable" in vars(value)


def module_namespaces(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """Where a module with this `__dict__` keeps what its attribute names refer to."""
    return [attributes[n] for n in ("_modules", "_parameters", "_buffers") if n in attributes]


def own_tensors(module: nn.Module) -> list[torch.Tensor | None]:
    """Its parameters and buffers. FSDP and others override the public ways to list them."""
    return [*module._parameters.values(), *module._buffers.values()]


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor, what this rank holds. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def custom_backend_name() -> str:
    return torch._C._get_privateuse1_backend_name()


@contextmanager
def past_first_iteration(ddp: nn.parallel.DistributedDataParallel) -> Iterator[None]:
    """A static graph's first backward pass would exchange gradients even under `no_sync`."""
    before = ddp._static_graph_delay_allreduce_enqueued
    ddp._static_graph_delay_allreduce_enqueued = True
    try:
        yield
    finally:
        ddp._static_graph_delay_allreduce_enqueued = before


def reset_reducer(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Forget a backward pass that never ended. Every rank must."""
    if hasattr(ddp, "reducer"):
        ddp.reducer._reset_state()


def sharded_groups(module: nn.Module) -> list[Any]:
    """The groups of parameters that `fully_shard` made for this module."""
    state = module._get_fsdp_state()  # type: ignore[operator]
    return [g for g in vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group] if g]


def unreduced_gradient_slots(group: Any) -> list[tuple[object, str]]:
    """Where FSDP accumulates gradients that neither `zero_grad` nor the optimizer sees."""
    gathered = (getattr(one, "_unsharded_param", None) for one in group.fsdp_params)
    return [
        (group, "_partial_reduce_output"),
        *((one, "unsharded_accumulated_grad") for one in group.fsdp_params),
        *((parameter, "grad") for parameter in gathered if parameter is not None),
    ]


def is_loaders_thread(thread: threading.Thread) -> bool:
    names = ("QueueFeederThread", "_pin_memory_loop", "(_serve)")  # the last hands descriptors on
    return any(name in thread.name for name in names)


def stages_of(pipeline: nn.Sequential) -> dict[str, nn.Module]:
    return pipeline._modules


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """`values()` would need the tensor sorted first."""
    return tensor.to_sparse_coo()._values()


def sparse_indices(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_sparse_coo()._indices()


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()
