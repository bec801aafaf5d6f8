"""Finds the training state that a step can change."""

import inspect
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from autotune.loaders import rng
from autotune.loaders.reachable import attributes_of, is_users, reachable, slots_of
from autotune.loaders.rebuild import wrappers_own
from autotune.loaders.torch_internals import local_part, map_leaves, own_tensors
from autotune.schema.units import MIB
from autotune.step.parallel import reshard

Kind = TypeVar("Kind")
LOOSE_TENSOR_BYTES = 64 * MIB  # larger tensors outside a module are taken for data
MAX_COUNTERS = 256  # in one dict or list
# Their objects count steps and keep flags for the training, and have no state_dict.
_FRAMEWORKS = (
    "accelerate.",
    "lightning.fabric.",
    "lightning_fabric.",
    "torch.distributed.algorithms.",
)
_WHOLE = (nn.Module, torch.optim.Optimizer, Dataset, DataLoader)


class TrainingState:
    """The modules, optimizers, schedulers, scalers, tensors and generators that a step reaches."""

    def __init__(
        self, step: object, preserve: Iterable[object] = (), loader: object = None
    ) -> None:
        preserve = [item for item in preserve if has_state_dict(item)]
        found = list(reachable(step, *preserve, opaque=_WHOLE, width=1024))
        # Trials run a copy of the loader's wrapper, which shares these with the user's.
        self.wrappers_own = [] if loader is None else wrappers_own(loader)
        found += reachable(*self.wrappers_own, opaque=(*_WHOLE, Sampler), depth=3)
        # Modules may own optimizers and the like, as Lightning's do; but not our way into data.
        owned = [vars(m) for top in _of_kind(found, nn.Module) for m in top.modules()]
        extras = [v for attributes in owned for k, v in attributes.items() if k not in _MODULE_OWN]
        found += reachable(*extras, opaque=_WHOLE, width=256, depth=3)
        found += _inside(_of_kind(found, torch.optim.Optimizer))

        self.modules = _unique(m for top in _of_kind(found, nn.Module) for m in top.modules())
        reshard(self.modules)
        self.optimizers = _unique(_of_kind(found, torch.optim.Optimizer))
        self.schedulers = _unique(_of_kind(found, torch.optim.lr_scheduler.LRScheduler))
        self.scalers = _unique(_of_kind(found, torch.amp.GradScaler))
        self.generators = _unique(filter(rng.is_generator, found))
        known = (*_WHOLE, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
        self.others: list[Any] = _unique(item for item in preserve if not isinstance(item, known))
        # Hand-written averages and schedules, known by their state_dict.
        self.holders = _unique(
            item
            for item in found
            if not issubclass(type(item), (type, Sampler, *known))
            if (has_state_dict(type(item)) and type(item).__dictoffset__)
            or _is_frameworks(type(item))
        )
        self.found = found
        loose = _of_kind(found, torch.Tensor)
        self.tensors = _unique(
            [t for m in self.modules for t in own_tensors(m)]
            + [p for o in self.optimizers for group in o.param_groups for p in group["params"]]
            + [t for o in self.optimizers for t in _tensors_in([o.state, o.param_groups])]
            + [t for holder in self.scalers + self.schedulers for t in _tensors_in(vars(holder))]
            + [t for holder in self.holders for t in _tensors_in(_slotted(holder))]
            + [t for t in loose if t.requires_grad or tensor_bytes(t) <= LOOSE_TENSOR_BYTES]
        )
        self.tensors = list(filter(_has_memory, self.tensors))

    def gradients(self) -> list[torch.Tensor]:
        return [t.grad for t in self.tensors if t.is_leaf and t.grad is not None]

    def saved_bytes(self) -> int:
        """Of a snapshot on this rank."""
        return sum(map(tensor_bytes, self.tensors + self.gradients()))

    @property
    def device(self) -> torch.device | None:
        """Where the step's weights are."""
        devices = [t.device for t in self.tensors if isinstance(t, nn.Parameter)]
        return next((d for d in devices if d.type != "cpu"), devices[0] if devices else None)

    def counters(self) -> dict[str, float]:
        """The plain numbers in the user's own objects, closures and globals, by name."""
        numbers = {}
        for value in self.found:
            if type(value) is FunctionType and is_users(value.__module__):
                with suppress(ValueError):  # a variable that is not yet assigned
                    variables = inspect.getclosurevars(value)
                    numbers.update({**variables.globals, **variables.nonlocals})
            elif _holds_counters(type(value)):
                members: Iterable[tuple[object, object]] = attributes_of(value).items()
                numbers.update({f"{type(value).__name__}.{k}": v for k, v in members})
        for name, value in list(numbers.items()):
            if issubclass(type(value), dict) or type(value) is list:
                members = enumerate(value) if type(value) is list else dict.items(value)
                members = itertools.islice(members, MAX_COUNTERS)
                numbers.update({f"{name}[{k!r}]": v for k, v in members if type(k) in (str, int)})
        return {name: v for name, v in numbers.items() if type(v) in (int, float) and v == v}

    def rewinder(self) -> Callable[[], None]:
        """A schedule may refuse to go past its last step, so each epoch of a trial starts anew."""
        saved = [(scheduler, _copy_containers(vars(scheduler))) for scheduler in self.schedulers]

        def rewind() -> None:
            for scheduler, attributes in saved:
                vars(scheduler).update(_copy_containers(attributes))

        return rewind


def _slotted(holder: object) -> list[object]:
    return [getattr(holder, name, None) for name in slots_of(type(holder))]


def _is_frameworks(kind: type) -> bool:
    return str(kind.__module__).startswith(_FRAMEWORKS) and not issubclass(kind, Enum)


def _inside(optimizers: list[torch.optim.Optimizer], depth: int = 3) -> list[object]:
    """The optimizers that these wrap, and the framework's objects that they hold."""
    held = [value for optimizer in optimizers for value in attributes_of(optimizer).values()]
    inner = _of_kind(held, torch.optim.Optimizer)
    deeper = _inside(inner, depth - 1) if inner and depth else []
    return [*inner, *deeper, *(value for value in held if _is_frameworks(type(value)))]


def _has_memory(tensor: torch.Tensor) -> bool:
    """FSDP frees the storage of gathered parameters, and keeps the tensors."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return not (is_plain and tensor.numel()) or tensor.untyped_storage().nbytes() > 0


def _holds_counters(kind: type) -> bool:
    is_own = is_users(kind.__module__) or issubclass(kind, SimpleNamespace | Namespace)
    return is_own and not issubclass(kind, (type, *_WHOLE))


def has_state_dict(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


_MODULE_OWN = frozenset(vars(nn.Module()))


def _of_kind(found: list[object], kind: type[Kind]) -> list[Kind]:
    return [cast(Kind, value) for value in found if issubclass(type(value), kind)]


def _unique(values: Iterable[Kind | None]) -> list[Kind]:
    return list({id(value): value for value in values if value is not None}.values())


def _tensors_in(tree: object) -> list[torch.Tensor]:
    found = reachable(tree, opaque=_WHOLE, width=1_000_000, depth=4)
    return _of_kind(list(found), torch.Tensor)


def tensor_bytes(tensor: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else local_part(tensor).numel() * tensor.element_size()


def _copy_containers(tree: Kind) -> Kind:
    return map_leaves(lambda leaf: leaf, tree)
