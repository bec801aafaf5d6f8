"""Ways in which a training loop changes its dataset, which persistent workers would not see."""

import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType

from torch.utils.data import DataLoader, Sampler

from autotune.loaders.reachable import is_users, names_in, reachable
from autotune.platform.bytecode import words_in

_READERS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_VERBS = ("set", "on_", "next", "new", "update")


def epoch_hook(loader: DataLoader) -> MethodType | None:
    """A method such as `set_epoch`."""
    for holder in _holders(loader):
        for name in sorted(dir(type(holder)), key=lambda name: name != "set_epoch"):
            if "epoch" in name and name.startswith(_VERBS):
                if (
                    type(function := inspect.getattr_static(type(holder), name, None))
                    is FunctionType
                ):
                    return MethodType(function, holder)
    return None


def other_change(loader: DataLoader) -> str | None:
    """By the code of the user's own classes: a method that only the loop can be calling, and that
    assigns to what reads use; or an epoch that reads use and the loop must be assigning."""
    for kind in dict.fromkeys(map(type, _holders(loader))):
        methods = [
            (name, member)
            for base in kind.__mro__
            if is_users(base.__module__)
            for name, member in vars(base).items()
            if isinstance(member, FunctionType)
        ]
        read = _used_by(_READERS, methods)
        own = read | _used_by(("__init__", "__post_init__"), methods)
        for name, method in methods:
            if (
                name not in own
                and not name.startswith("_")
                and read & words_in(method.__code__).stored
            ):
                return f"{kind.__name__}.{name}"
        for name in sorted(read - dict(methods).keys()):
            if name.split("_")[-1] == "epoch" and "per_epoch" not in name:
                return f"{kind.__name__}.{name}"
    return None


def _holders(loader: DataLoader) -> Iterator[object]:
    skipped = (Sampler, DataLoader)
    for value in reachable(loader.dataset, loader.collate_fn, opaque=skipped, width=16):
        if not issubclass(type(value), (type, *skipped)) and type(value).__module__ != "builtins":
            yield value


def _used_by(roots: tuple[str, ...], methods: list[tuple[str, FunctionType]]) -> set[str]:
    """The names in these methods, and in those that they name."""
    names: set[str] = set()
    new = set(roots)
    while new:
        names |= new
        new = {used for name, m in methods if name in new for used in names_in(m.__code__)} - names
    return names
