"""An error that a signal handler raises in our code reaches the program."""

import ast
import os
import sys

import numpy as np
import pytest

from autotune.fast.calls.store_files import private_store
from autotune.platform.signal_errors import suppress
from kit import ROOT


def handler(number, frame):
    raise TimeoutError


def test_only_other_errors_are_suppressed():
    with suppress(OSError):
        raise TimeoutError
    with pytest.raises(TimeoutError), suppress(OSError):
        handler(14, sys._getframe())


def test_a_timeout_is_taken_for_neither_damage_nor_a_full_store(monkeypatch):
    store = private_store(2**20)
    monkeypatch.setattr(os, "pread", lambda *_: handler(14, sys._getframe()))
    for use in (lambda: store.get(1), lambda: store.put(1, np.ones(3), None, 0)):
        with pytest.raises(TimeoutError):
            use()
    assert not (store.counts or store.is_full)


@pytest.mark.parametrize("package", ["engine", "fast", "platform", "state"])
def test_no_code_that_runs_in_reads_swallows_one(package):
    swallowing = []
    for file in (ROOT / "autotune" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "contextlib":
                swallowing += [file.name] * ("suppress" in ast.unparse(node))
            elif isinstance(node, ast.ExceptHandler):
                first, _, rest = ast.unparse(node).partition(":")
                if "OSError" in first or "Exception" in first:
                    swallowing += [file.name] * ("raise" not in rest)
    assert swallowing == ["order.py"] * (package == "engine")  # which raises it in its turn
