"""What DDP and FSDP need, around steps that may fail and are then undone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autotune.loaders.patches import Patch, calls_to, library_slot, patched
from autotune.loaders.torch_internals import (
    parameter_slots,
    past_first_iteration,
    reset_reducer,
    sharded_groups,
    unreduced_gradient_slots,
)


def replicas_in(modules: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    return [module for module in modules if issubclass(type(module), DistributedDataParallel)]  # type: ignore[misc]


def sharded_in(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those of `fully_shard`, outermost first. Importing their class would take a second."""
    return [m for m in modules if any(kind.__name__ == "FSDPModule" for kind in type(m).__mro__)]


def reshard(modules: Sequence[nn.Module]) -> None:
    """After a forward pass alone, a module holds gathered parameters in place of its own."""
    for module in sharded_in(modules):
        module.reshard()  # type: ignore[operator]


class ShardedAccumulation:
    """FSDP's own state between the steps of a gradient accumulation."""

    _FLAGS = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._groups = [group for module in sharded_in(modules) for group in sharded_groups(module)]
        self._flags = [(g, name, getattr(g, name)) for g in self._groups for name in self._FLAGS]

    def _slots(self) -> Iterator[tuple[object, str]]:
        return (slot for group in self._groups for slot in unreduced_gradient_slots(group))

    @property
    def is_under_way(self) -> bool:
        return any(getattr(owner, name) is not None for owner, name in self._slots())

    def undo(self) -> None:
        """Back to before one had begun."""
        for owner, name in self._slots():
            setattr(owner, name, None)
        for group, name, value in self._flags:
            setattr(group, name, value)


def can_recover(modules: Sequence[nn.Module]) -> bool:
    return all(hasattr(type(module), "reset_iter_state") for module in sharded_in(modules))


def recover(modules: Sequence[nn.Module]) -> None:
    """After a step that failed half-way, on every rank."""
    for ddp in replicas_in(modules):
        reset_reducer(ddp)
    for module in sharded_in(modules) if can_recover(modules) else ():
        with suppress(RuntimeError):  # only the outermost takes it
            module.reset_iter_state()  # type: ignore[operator]


@contextmanager
def without_exchange(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Steps in here leave DDP's reducer as it is, and no rank waits for another's gradients."""
    with ExitStack() as stack:
        if sharded_in(modules):
            stack.enter_context(patched(_local_collectives()))
        for ddp in replicas_in(modules):
            stack.enter_context(ddp.no_sync())
            syncs, ddp.require_forward_param_sync = ddp.require_forward_param_sync, False
            stack.callback(setattr, ddp, "require_forward_param_sync", syncs)
            if ddp.static_graph:
                stack.enter_context(past_first_iteration(ddp))
                stack.enter_context(_with_aliases(ddp))
        yield


def _local_collectives() -> list[Patch]:
    """They fill FSDP's buffers from this rank's own shard, so a step takes the same memory."""

    def gather(usual: object, *tensors: Any, **named: Any) -> None:
        whole, part = [*tensors, *filter(torch.is_tensor, named.values())][:2]
        whole.view(-1, part.numel()).copy_(part.reshape(-1).clone())

    def scatter(usual: object, *tensors: Any, **named: Any) -> None:
        part, whole = [*tensors, *filter(torch.is_tensor, named.values())][:2]
        part.view(-1).copy_(whole.reshape(-1)[: part.numel()])

    local: dict[str, Callable[..., object]] = {
        **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), gather),
        **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_single"), scatter),
        "all_reduce": lambda usual, *tensors, **named: None,
    }
    slots = {name: library_slot(f"torch.distributed:{name}") for name in local}
    return [calls_to(slot, local[name]) for name, slot in slots.items() if slot]


@contextmanager
def _with_aliases(model: nn.Module) -> Iterator[None]:
    """A static graph counts its parameters' gradients even under `no_sync`. So other parameters
    over the same memory take their place, and hand their gradients on."""
    slots = [
        (own, name, parameter)
        for own in map(parameter_slots, model.modules())
        for name, parameter in own.items()
        if parameter is not None and parameter.requires_grad
    ]
    aliases = {parameter: nn.Parameter(parameter.detach()) for *_, parameter in slots}
    for parameter, alias in aliases.items():
        alias.register_post_accumulate_grad_hook(partial(_hand_on, parameter))
    try:
        for own, name, parameter in slots:
            own[name] = aliases[parameter]
        yield
    finally:
        for own, name, parameter in slots:
            own[name] = parameter


def _hand_on(parameter: nn.Parameter, alias: nn.Parameter) -> None:
    parameter.grad, alias.grad = alias.grad, None
