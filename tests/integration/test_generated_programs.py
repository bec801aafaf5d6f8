"""Any program prints the same when it is tuned. For many: PROGRAMS=1000 pytest -n 5 THIS_FILE"""

import multiprocessing
import os
from dataclasses import replace
from functools import partial

import pytest
from generated import Program
from torch.utils.data import DataLoader

from autotune import LoaderConfig
from autotune.launcher import configured
from autotune.live import dispatch
from autotune.live.run_directory import RunOptions
from kit import QUICK_LIVE, adaptive

pytestmark = pytest.mark.slow

FAST = LoaderConfig(num_workers=3, prefetch_factor=2, sample_cache=True)
# One read writes, with a cache; a sampler is steered while the user's workers must stay.
RARE = (173, 202, 255, 301, 695, 713)


def under_config(loader):
    """As the hook of `autotune run --config` does it."""
    configured.configure(loader, RunOptions(None, {"train": FAST}))
    tuner = configured.tuner_for(loader)
    iterate = partial(dispatch.iterate, tuner=tuner, plain=DataLoader.__iter__, is_custom=False)
    loader.__class__ = type("Hooked", (DataLoader,), {"__iter__": lambda self: iterate(self)})
    return loader


WAYS = [
    adaptive,
    partial(adaptive, space="fast"),
    under_config,
    partial(adaptive, space="fast", exact=True),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder_and_the_same_start_method_afterwards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    multiprocessing.set_start_method("fork", force=True)


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("PROGRAMS", 24))), *RARE}))
def test_it_prints_the_same(seed, capsys):
    program = Program.from_seed(seed)
    way = WAYS[seed % 4]
    if way is not under_config and seed not in RARE and seed // 4 % 2:
        way = partial(way, _policy=replace(QUICK_LIVE, head_start=0.25))
    assert program.run(way, seconds=0.003) == program.run(), program
    said = capsys.readouterr().err
    is_held = any(words in said for words in ("not-adapted", "going back", "after all"))
    assert not (program.is_harmless and is_held), (program, said)
