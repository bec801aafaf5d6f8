"""Compiles the kernels once for a machine, into the user's cache folder."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from autotune.platform import system
from autotune.platform.signal_errors import suppress
from autotune.platform.threads import start_quietly

SOURCE = Path(__file__).with_name("kernels.c")
NO_COMPILER = "they need a C compiler: pip install 'loader-autotune[kernels]' brings one"
_FLAGS = ("-O3", "-ffp-contract=off", "-fno-trapping-math", "-shared", "-fPIC")
# A process of its own renames the result, so that the training need not wait for it.
_BUILD = """import os, subprocess, sys
*command, draft, target = sys.argv[1:]
subprocess.call([*command, draft]) or os.replace(draft, target)"""
_INT, _LONG, _ADDRESS = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p

_loaded: list[ctypes.CDLL] = []


def _compiler() -> list[str] | None:
    if found := shutil.which("cc"):
        return [found]
    return [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else None


@functools.cache
def _target() -> tuple[Path, list[str]]:
    flags = [*_FLAGS, *["-mavx2"] * system.has_avx2()]
    key = hashlib.sha256(SOURCE.read_bytes() + repr((flags, system.name())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return folder / "loader-autotune" / f"kernels-{key[:16]}.so", flags


@functools.cache
def _start_building() -> subprocess.Popen[bytes] | None:
    (target, flags), compiler = _target(), _compiler()
    with suppress(OSError):
        if compiler and not target.exists():
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            command = [
                *compiler,
                *flags,
                str(SOURCE),
                "-lm",
                "-o",
                f"{target}.{os.getpid()}",
                str(target),
            ]
            return start_quietly([sys.executable, "-c", _BUILD, *command])
    return None


def prepare(waits: bool) -> str:
    """In the training process. Says why there will be no kernels, if that is known."""
    if not system.HAS_SIGNALS:
        return "they are not built for Windows"
    building = _start_building()
    if building and waits:
        building.wait()
    if (building and building.poll() is None) or kernels():
        return ""
    return f"they could not be built in {_target()[0].parent}" if _compiler() else NO_COMPILER


def kernels() -> ctypes.CDLL | None:
    """None until they are built."""
    if not _loaded and os.path.exists(_target()[0]):
        with suppress(OSError):
            _loaded.append(_load(_target()[0]))
    return _loaded[0] if _loaded else None


def _load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    source: list[Any] = [_ADDRESS, _LONG, _LONG, _INT, _INT]
    library.resize.argtypes = [_ADDRESS, _LONG, *[_INT] * 3, _ADDRESS, *[_INT] * 4]
    library.blur.argtypes = [_ADDRESS, _LONG, _INT, _INT, _ADDRESS, ctypes.c_float]
    library.widen.argtypes = [*source, _ADDRESS]
    library.look_up.argtypes = [*source, _INT, _ADDRESS, _INT, _ADDRESS, _INT]
    library.sum_of_grays.argtypes, library.sum_of_grays.restype = [_ADDRESS, _LONG], _LONG
    library.blend.argtypes = [_ADDRESS, _ADDRESS, _LONG, _INT, ctypes.c_float, ctypes.c_float]
    library.turn_hue.argtypes = [_ADDRESS, _ADDRESS, _LONG, _INT]
    if system.has_avx2():
        library.affine.argtypes = [
            _ADDRESS,
            _LONG,
            _INT,
            _INT,
            _ADDRESS,
            _INT,
            _INT,
            _ADDRESS,
            _INT,
        ]
    return library
