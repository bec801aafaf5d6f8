"""Whether the rest of a program would miss what reads put in a container."""

import sys
from types import ModuleType

import pytest
from torch.utils.data import DataLoader

from autotune.state.writes import WriteJudge

START = """
import argparse, io, torch
args = argparse.Namespace(kept_here=True)
class Data:
    def __init__(self):
        self.kept_here = {}
    def __getitem__(self, index):
        return self.sample_at(index)
    def sample_at(self, index):
        READ
    METHOD
data = Data()
"""
CACHES = "return self.kept_here.setdefault(index, torch.ones(2))"


@pytest.mark.parametrize(
    ("read", "method", "rest", "is_missed"),
    [
        ("self.kept_here[index] = OSError()", "", "", True),
        ("self.kept_here.update({index: torch.ones(2)})", "", "", True),
        (CACHES, "", "", False),
        (CACHES, "def save(self): return self.kept_here", "", True),
        (CACHES, "def __del__(self): self.kept_here", "", True),
        (CACHES, "", "def count(): return len(data.kept_here)", True),
        (CACHES, "", "@torch.no_grad()\ndef count(one): return one.kept_here.keys()", True),
        (CACHES, "", "def count(one): return getattr(one, 'kept_here', ())", True),
        (CACHES, "", "def look(one): return one.sample_at(3)", True),
        (CACHES, "", "alias = data.kept_here\ndef count(): return len(alias)", True),
        (CACHES, "", "class Own: pass\nown = Own()\nown.mine = vars(data)['kept_here']", True),
        (CACHES, "", "def flag(): return args.kept_here", False),
        (CACHES, "", "def reset(layer): layer.kept_here.zero_()", False),
        (CACHES, "", "class Own:\n def get(self): return self.kept_here", False),
        (
            "return self.kept_here.setdefault(index, io.BytesIO())",
            "def close(self): self.kept_here.clear()",
            "",
            False,
        ),
    ],
)
def test_what_is_missed(read, method, rest, is_missed, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "filling_job", job := ModuleType("filling_job"))
    job.__file__ = str(tmp_path / "filling_job.py")
    exec(START.replace("READ", read).replace("METHOD", method) + rest, vars(job))
    judge = WriteJudge(DataLoader(job.data))
    job.data[1]
    judge.observe(lambda: job.data[1])
    assert bool(judge.filled_for_the_script()) == is_missed
