"""A program forks in mid-epoch, as to evaluate. Neither side may use what the other owns."""

import pytest

from autotune.platform import system
from kit import cli, python, write

pytestmark = [pytest.mark.programs, pytest.mark.skipif(not system.FORKS, reason="it forks")]

SCRIPT = """
    import multiprocessing, os, sys, time
    import torch
    from torch.utils.data import DataLoader

    class Data:
        def __len__(self): return 96
        def __getitem__(self, index): return time.sleep(0.003) or torch.full((20_000,), index)

    def read_all(midway=lambda: None):
        seen = []
        for batch in loader:
            if len(seen) == 16:
                midway()
            seen += [row.unique().item() for row in batch]
        assert sorted(seen) == list(range(96)), seen

    def evaluate(meanwhile=lambda: None):
        (child := multiprocessing.get_context("fork").Process(target=read_all)).start()
        meanwhile()
        child.join()
        assert child.exitcode == 0

    def fork_and_exit():
        assert not multiprocessing.active_children()
        if not (pid := os.fork()):
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0

    torch.set_num_threads(1)
    loader = DataLoader(Data(), 4, shuffle=True, {options})
    {wrap}
    for epoch in range(5):
        read_all({midway})
    evaluate(meanwhile=read_all)
"""
ADAPTIVE = "import autotune; loader = autotune.adaptive(loader, space='fast')"


@pytest.mark.parametrize(
    ("wrap", "options", "midway"),
    [
        ("", "num_workers=0", "evaluate"),
        ("", "num_workers=2", "evaluate"),
        ("", "num_workers=0", "fork_and_exit"),
        (ADAPTIVE, "num_workers=0", "evaluate"),
        (ADAPTIVE, "num_workers=2, persistent_workers=True", "evaluate"),
    ],
    ids=["run", "run with workers", "exit", "adaptive", "persistent"],
)
def test_both_sides_of_a_fork_get_every_sample(tmp_path, wrap, options, midway):
    script = write(tmp_path / "train.py", SCRIPT.format(wrap=wrap, options=options, midway=midway))
    done = python(script) if wrap else cli("run", "--space", "fast", script)
    assert "going back" not in done.stderr and "Traceback" not in done.stderr
