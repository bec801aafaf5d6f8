"""`autotune run` puts this folder on PYTHONPATH, so every Python of its program starts here.

Nothing heavy is imported until the program builds a DataLoader.
"""

from __future__ import annotations

import functools
import gc
import importlib.machinery
import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any


def _hook() -> ModuleType | None:
    """None in a trial, and in a Python that lacks loader-autotune."""
    return _import_hook() if "AUTOTUNE_RUN" in os.environ else None


@functools.cache
def _import_hook() -> ModuleType | None:
    began, collects = time.perf_counter(), gc.isenabled()
    name = os.environ.get("AUTOTUNE_RUN_HOOK", "hook")
    gc.disable()  # a full collection of torch's objects would take a quarter of this import
    try:
        hook = importlib.import_module(f"autotune.launcher.{name}")
    except Exception as error:
        print(f"autotune: {sys.executable} runs untuned: {error!r}", file=sys.stderr)
        return None
    finally:
        if not gc.get_freeze_count():  # as old objects, ours do not bring such a collection on
            gc.freeze()
            gc.unfreeze()
        if collects:
            gc.enable()
    vars(hook)["import_seconds"] = time.perf_counter() - began
    return hook


def _wrap_iter(kind: Any, is_custom: bool) -> None:
    plain = kind.__iter__

    @functools.wraps(plain)
    def __iter__(self: object) -> object:
        hook = _hook()
        return hook.iterate(self, plain, is_custom) if hook else plain(self)

    kind.__iter__ = __iter__


def _patch(loader_class: Any) -> None:
    plain_init = loader_class.__init__

    @functools.wraps(plain_init)
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        plain_init(self, *args, **kwargs)
        if hook := _hook():
            hook.built(self)

    def __init_subclass__(kind: Any, **kwargs: object) -> None:
        super(loader_class, kind).__init_subclass__(**kwargs)
        with suppress(ImportError):  # said once the program builds a loader
            from autotune.loaders.torch_internals import bypasses_stock_iteration

            if bypasses_stock_iteration(kind):
                _wrap_iter(kind, is_custom=True)

    loader_class.__init__ = __init__
    loader_class.__init_subclass__ = classmethod(__init_subclass__)
    _wrap_iter(loader_class, is_custom=False)


class _AfterImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch.utils.data.dataloader":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module.DataLoader)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def _chain() -> None:
    """Run the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _chain()
