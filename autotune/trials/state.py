"""Saves what a step changes, and puts it back in place, bit for bit."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset, Sampler

from autotune.errors import TuneError
from autotune.loaders import rng
from autotune.loaders.reach import is_users, reachable
from autotune.units import MIB, format_bytes

LOOSE_TENSOR_BYTES = 64 * MIB  # larger tensors outside a module are taken for data
_WHOLE = (nn.Module, torch.optim.Optimizer, Dataset, DataLoader)


class TrainingState:
    """The modules, optimizers, schedulers, scalers, tensors and generators that a step reaches."""

    def __init__(self, step: Any, preserve: Iterable[Any] = ()) -> None:
        preserve = [item for item in preserve if has_state_dict(item)]
        found = list(reachable(step, *preserve, opaque=_WHOLE, width=1024))
        # Modules may own optimizers and the like, as Lightning's do; but not our way into data.
        owned = [vars(m) for top in _of_kind(found, nn.Module) for m in top.modules()]
        extras = [v for attributes in owned for k, v in attributes.items() if k not in _MODULE_OWN]
        found += reachable(*extras, opaque=_WHOLE, width=256, depth=3)

        self.modules = _unique(m for top in _of_kind(found, nn.Module) for m in top.modules())
        self.optimizers = _unique(_of_kind(found, torch.optim.Optimizer))
        self.schedulers = _unique(_of_kind(found, torch.optim.lr_scheduler.LRScheduler))
        self.scalers = _unique(_of_kind(found, torch.amp.GradScaler))
        self.generators = _unique(filter(rng.is_generator, found))
        known = (*_WHOLE, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
        self.others = _unique(item for item in preserve if not isinstance(item, known))
        # Hand-written averages and schedules, known by their state_dict.
        self.holders = _unique(
            item
            for item in found
            if not isinstance(item, (type, Sampler, *known)) and has_state_dict(type(item))
            if hasattr(item, "__dict__")
        )
        self._found = found
        loose = _of_kind(found, torch.Tensor)
        self.tensors = _unique(
            [t for m in self.modules for t in (*m._parameters.values(), *m._buffers.values())]
            + [p for o in self.optimizers for group in o.param_groups for p in group["params"]]
            + [t for o in self.optimizers for t in _tensors_in([o.state, o.param_groups])]
            + [t for holder in self.scalers + self.schedulers for t in _tensors_in(vars(holder))]
            + [t for t in loose if t.requires_grad or _bytes(t) <= LOOSE_TENSOR_BYTES]
        )

    @property
    def device(self) -> torch.device | None:
        """Where the step's weights are."""
        devices = [t.device for t in self.tensors if isinstance(t, nn.Parameter)]
        return next((d for d in devices if d.type != "cpu"), devices[0] if devices else None)

    def counters(self) -> dict[str, float]:
        """The plain numbers in the user's own objects, closures and globals, by name."""
        numbers = {}
        for value in self._found:
            if type(value) is FunctionType and is_users(value.__module__):
                with suppress(ValueError):  # a variable that is not yet assigned
                    variables = inspect.getclosurevars(value)
                    numbers.update({**variables.globals, **variables.nonlocals})
            elif is_users(type(value).__module__) and not issubclass(type(value), (type, *_WHOLE)):
                members = getattr(value, "__dict__", {}).items()
                numbers.update({f"{type(value).__name__}.{k}": v for k, v in members})
        return {name: v for name, v in numbers.items() if type(v) in (int, float) and v == v}

    def rewinder(self) -> Callable[[], None]:
        """A schedule may refuse to go past its last step, so each epoch of a trial starts anew."""
        saved = [(scheduler, _copy_containers(vars(scheduler))) for scheduler in self.schedulers]

        def rewind() -> None:
            for scheduler, attributes in saved:
                vars(scheduler).update(_copy_containers(attributes))

        return rewind


class Snapshot:
    def __init__(self, state: TrainingState, free_bytes: int) -> None:
        if any(nn.parameter.is_lazy(tensor) for tensor in state.tensors):
            raise TuneError(
                "The model has lazy parameters, which a trial would initialise."
                " Run one forward pass before tuning."
            )
        grads = [t.grad for t in state.tensors if t.is_leaf and t.grad is not None]
        needed = sum(map(_bytes, state.tensors + grads))
        if needed > free_bytes:
            raise TuneError(
                f"Restoring the training state needs a {format_bytes(needed)} copy on the host, and"
                f" {format_bytes(free_bytes)} is free. Pass step_time= in place of the step."
            )
        self._values = [(t, t.data, t.detach().to("cpu", copy=True)) for t in state.tensors + grads]
        self._grads = [(t, t.grad, t.requires_grad) for t in state.tensors if t.is_leaf]
        self._containers: list[tuple[Any, Any]] = []
        holders = state.modules + state.optimizers + state.schedulers + state.scalers
        for holder in holders + state.holders:
            # DDP's own attributes mirror its reducer, which cannot be rolled back.
            if not isinstance(holder, nn.parallel.DistributedDataParallel):
                self._remember(vars(holder), depth=4)
        self._modes = [(module, module.training) for module in state.modules]
        self._others = [(item, copy.deepcopy(item.state_dict())) for item in state.others]
        generators = state.generators + rng.global_generators()
        self._generators = [(generator, rng.state_of(generator)) for generator in generators]
        self._device_rngs = [
            (backend, device, backend.get_rng_state(device))
            for device in _accelerators(state)
            if hasattr(backend := torch.get_device_module(device.type), "get_rng_state")
        ]

    def _remember(self, container: Any, depth: int) -> None:
        """Which objects each dict and list holds, so that what a step adds is removed again."""
        if depth and isinstance(container, dict | list | set) and len(container) < 1_000_000:
            members = dict(container) if isinstance(container, dict) else list(container)
            self._containers.append((container, members))
            for member in members.values() if isinstance(members, dict) else members:
                self._remember(member, depth - 1)

    def restore(self) -> None:
        for item, saved in self._others:
            item.load_state_dict(copy.deepcopy(saved))
        for container, members in self._containers:
            if isinstance(container, list):
                container[:] = members
            elif _differs(container, members):
                container.clear()
                container.update(members)
        for module, training in self._modes:
            module.training = training
        for tensor, data, saved in self._values:
            _put_back(tensor, data, saved)
        for tensor, grad, requires_grad in self._grads:
            if tensor.grad is not grad:
                tensor.grad = grad
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        for generator, saved in self._generators:
            rng.set_state(generator, saved)
        for backend, device, saved in self._device_rngs:
            backend.set_rng_state(saved, device)


def _put_back(tensor: torch.Tensor, data: torch.Tensor, saved: torch.Tensor) -> None:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if plain and (tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape):
            tensor.data = data
        # Unchanged memory is not written to: it may be an expanded view, or a read-only mapping.
        if not (plain and tensor.is_cpu and _same_bits(data, saved)):
            if plain and 0 in data.stride():
                index = tuple(slice(1) if stride == 0 else slice(None) for stride in data.stride())
                data, saved = data[index], saved[index]
            data.copy_(saved)


def _same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    if left.is_quantized or left.is_conj():
        return torch.equal(left, right)
    return torch.equal(*(t.contiguous().reshape(-1).view(torch.uint8) for t in (left, right)))


def _differs(container: Any, members: Any) -> bool:
    if isinstance(container, set) or container.keys() != members.keys():
        return True
    return any(container[key] is not value for key, value in members.items())


def has_state_dict(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


_MODULE_OWN = frozenset(vars(nn.Module()))


def _accelerators(state: TrainingState) -> set[torch.device]:
    devices = {t.device for t in state.tensors if t.device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return devices


def _of_kind(found: list[Any], kind: type) -> list[Any]:
    return [value for value in found if issubclass(type(value), kind)]


def _unique(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values if value is not None}.values())


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    found = reachable(tree, opaque=_WHOLE, width=1_000_000, depth=4)
    return _of_kind(list(found), torch.Tensor)


def _bytes(tensor: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()


def _copy_containers(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf, tree)
