"""`autotune run --observe`, around programs that know nothing of it."""

import re
import sys

import pytest

from kit import cli, python, torchrun, write

pytestmark = pytest.mark.programs

WATCHFUL = """
    import random, sys, time, torch
    from torch.utils.data import DataLoader
    from kit import Rows, slow

    reads, events = [], []
    STARTS = ("os.fork", "os.exec", "os.posix_spawn", "subprocess.Popen")
    sys.addaudithook(lambda event, _: event in STARTS and events.append(event))
    random.seed(0), torch.manual_seed(0)
    data = Rows(160, lambda index: slow(reads.append(index) or index + random.random()))
    kept = DataLoader(Rows(8), 2, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        batches = iter(DataLoader(data, 8, shuffle=True))
        print(type(batches), [batch.tolist() for batch in batches])
        with torch.no_grad():
            print(iter(kept) is iter(kept), [slow(batch.tolist(), 0.2) for batch in kept])
    print(reads, events, torch.rand(1).item(), random.random())
    sys.exit(3)
"""


def test_nothing_changes_and_each_loader_is_reported(tmp_path):
    write(tmp_path / "train.py", WATCHFUL)
    seen = cli("run", "--observe", "train.py", cwd=tmp_path, code=3)
    assert seen.stdout == python("train.py", cwd=tmp_path, code=3).stdout
    assert "['os.fork']" in seen.stdout  # the script's own worker
    train, held_out = seen.stderr.split("== eval: Rows (train.py:11) ==")
    assert "== train: Rows (train.py:13) ==" in train and "40 batches in 2 passes" in train
    assert int(re.search(r"this loader (\d+)%", train)[1]) > 50 and "storage" in train
    assert "8 batches" in held_out and "1 worker" in held_out
    assert seen.stderr.endswith("  autotune run -o loader.json train.py\n")


def test_each_rank_is_reported_and_the_slow_one_named(tmp_path):
    script = """
        import torch
        from kit import Slow, slow

        torch.distributed.init_process_group("gloo")
        data = Slow(80, 0.02 * torch.distributed.get_rank())
        for batch in torch.utils.data.DataLoader(data, 4):
            slow(torch.distributed.barrier(), 0.01)
    """
    job = write(tmp_path / "job.py", script)
    report = cli("run", "--observe", "--", sys.executable, *torchrun(), job).stderr
    first, second = map(int, re.findall(r"rank \d \(on .*\) waits (\d+)%", report))
    assert first < second and "slow-rank: The other ranks wait for rank 1" in report


def test_a_program_that_is_killed_is_still_reported(tmp_path):
    script = """
        import os, kit
        for number, batch in enumerate(kit.slow_loader()):
            if number == 10:
                os.kill(os.getpid(), 9)
    """
    done = cli("run", "--observe", write(tmp_path / "job.py", script), code=-9)
    assert "== train: Slow" in done.stderr


def test_it_saves_nothing(tmp_path):
    done = cli("run", "--observe", "-o", "loader.json", "train.py", cwd=tmp_path, code=2)
    assert "Leave it out to tune" in done.stderr
