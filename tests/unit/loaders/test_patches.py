"""Stand-ins last for a while, and no module keeps one."""

import builtins
import importlib
import sys

from autotune.loaders.patches import calls_to, item_slot, patched


def test_a_module_that_is_imported_meanwhile_finds_the_original(tmp_path, monkeypatch):
    (tmp_path / "keeps_print.py").write_text("found = print")
    monkeypatch.syspath_prepend(tmp_path)
    usual, calls, slot = print, [], item_slot(vars(builtins), "print")
    outer = calls_to(slot, lambda inner: calls.append("outer"))
    with (
        patched([outer]),
        patched([calls_to(slot, lambda inner: calls.append("inner") or inner())]),
    ):
        found = importlib.import_module("keeps_print").found
        print()
    del sys.modules["keeps_print"]
    assert found is usual is print and calls == ["inner", "outer"]
