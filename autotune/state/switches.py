"""Settings of the whole process that change what a read gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch

from autotune.loaders.patches import (
    library_slot,
)
from autotune.state import libraries
from autotune.state.probes import Place, Probe


def switch_probes() -> list[Probe]:
    others: dict[str, Callable[[], object]] = {
        "autocast on the CPU": _autocast,
        "the warnings that raise": _raising,
        "NumPy's handling of errors": lambda: [
            k for k, how in np.geterr().items() if how == "raise"
        ],
    }
    for path in (*libraries.SWITCHES, *libraries.SWITCH_GETTERS):
        if slot := library_slot(path):
            others[path.replace(":", ".")] = slot.get if path in libraries.SWITCHES else slot.get()
    return [
        Probe(Place("the default dtype"), torch.get_default_dtype, "content"),
        *(Probe(Place(name, False), read, "content") for name, read in others.items()),
    ]


def _raising() -> object:
    return [rule for rule in warnings.filters if rule[0] == "error"]


def _autocast() -> object:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
