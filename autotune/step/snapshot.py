"""Saves what a step changes, and puts it back in place, bit for bit."""

import copy
from contextlib import suppress
from types import MemberDescriptorType

import torch
from torch import nn

from autotune.loaders import rng
from autotune.loaders.reachable import attributes_of, slots_of
from autotune.loaders.torch_internals import local_part
from autotune.step.parallel import ShardedAccumulation, reshard
from autotune.step.state import TrainingState

MAX_MEMBERS = 1_000_000  # a longer container is taken for data


class Snapshot:
    def __init__(self, state: TrainingState) -> None:
        self._modules, self._accumulation = state.modules, ShardedAccumulation(state.modules)
        self._values = [
            (tensor, local_part(tensor).data, local_part(tensor).detach().to("cpu", copy=True))
            for tensor in state.tensors + state.gradients()
        ]
        self._grads = [(t, t.grad, t.requires_grad) for t in state.tensors if t.is_leaf]
        self._containers: list[tuple[dict | list | set, dict | list]] = []
        self._slots: list[tuple[object, MemberDescriptorType, object]] = []
        self._remember(state.wrappers_own, depth=4)
        holders = state.modules + state.optimizers + state.schedulers + state.scalers
        for holder in holders + state.holders:
            # DDP's own attributes mirror its reducer, which cannot be rolled back.
            if not isinstance(holder, nn.parallel.DistributedDataParallel):
                self._remember(attributes_of(holder), depth=4)
            for slot in slots_of(type(holder)).values():
                with suppress(AttributeError):  # not yet assigned
                    self._slots.append((holder, slot, slot.__get__(holder)))
                    self._remember(self._slots[-1][2], depth=3)
        self._modes = [(module, module.training) for module in state.modules]
        self._others = [(item, copy.deepcopy(item.state_dict())) for item in state.others]
        generators = state.generators + rng.global_generators()
        self._generators = [(generator, rng.state_of(generator)) for generator in generators]
        self._device_rngs = [
            (backend, device, backend.get_rng_state(device))
            for device in _accelerators(state)
            if hasattr(backend := torch.get_device_module(device.type), "get_rng_state")
        ]

    def _remember(self, container: object, depth: int) -> None:
        """Which objects each dict and list holds, so that what a step adds is removed again."""
        if depth and isinstance(container, dict | list | set) and len(container) < MAX_MEMBERS:
            members = dict(container) if isinstance(container, dict) else list(container)
            self._containers.append((container, members))
            for member in members.values() if isinstance(members, dict) else members:
                self._remember(member, depth - 1)

    def restore(self) -> None:
        reshard(self._modules)
        self._accumulation.undo()
        for holder, slot, value in self._slots:
            slot.__set__(holder, value)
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
            local = local_part(tensor)  # FSDP may have moved it, and expects it where it is now
            _put_back(local, data if local is tensor else local.data, saved)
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


def _differs(container: dict | set, members: dict | list) -> bool:
    if (
        isinstance(container, set)
        or isinstance(members, list)
        or container.keys() != members.keys()
    ):
        return True
    return any(container[key] is not value for key, value in members.items())


def _accelerators(state: TrainingState) -> set[torch.device]:
    devices = {t.device for t in state.tensors if t.device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return devices
