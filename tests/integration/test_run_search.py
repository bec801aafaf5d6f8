"""`autotune run --tune-only`, with knobs that would change a running training."""

import sys
from unittest.mock import Mock

import pytest

import autotune
from autotune.cli.search import tune_and_search
from autotune.launcher import program_search
from autotune.live.run_directory import RunOptions
from autotune.result import load_run
from kit import cli, torchrun, write
from search_spaces import SearchSpace

pytestmark = pytest.mark.programs

# A step costs the same at any size, so the largest batch that works is far the fastest.
SCRIPT = """
    import os, time, torch
    from torch.utils.data import DataLoader

    print("started", file=open("starts", "a"))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    loader = DataLoader(range(10**5), 8, shuffle=True)
    # On a busy machine the first run's trial takes up to 1.5 s, and must end within a pass.
    steps = {steps} if open("starts").read().count("started") > 1 else max(250, {steps})
    for epoch in range({epochs}):
        for _, batch in zip(range(steps), loader):
            {step}
            time.sleep(0.01)
"""
NO_WORKERS = ("--set", "num_workers=0")


def search(tmp_path, *flags, step="pass", epochs=1, steps=10**9, command=("job.py",), code=0):
    write(tmp_path / "job.py", SCRIPT.format(step=step, epochs=epochs, steps=steps))
    files = ("-o", "loader.json", "--record", "run.json")
    return cli("run", "--tune-only", *flags, *files, *command, cwd=tmp_path, code=code)


def test_it_survives_running_out_of_memory_and_of_steps(tmp_path):
    step = "if len(batch) > 50: raise torch.OutOfMemoryError('CUDA out of memory')"
    done = search(
        tmp_path, "--set", "batch_size=8..256", *NO_WORKERS, step=step, epochs=8, steps=45
    )
    assert "checkpoints and logs" in done.stderr.splitlines()[0] and "Traceback" not in done.stderr
    run = load_run(tmp_path / "run.json")
    assert autotune.load(tmp_path / "loader.json").batch_size == 32
    assert {"out-of-memory", "learning-rate"} <= {finding.code for finding in run.findings}
    assert {trial.state for trial in run.trials} == {"ok", "out-of-memory"}
    assert (tmp_path / "starts").read_text().count("started") > 2


def test_a_program_that_starts_slowly_is_waited_for_as_long_again(tmp_path, monkeypatch):
    script = SCRIPT.format(step="pass", epochs=1, steps=10**9)
    write(tmp_path / "job.py", "\n    import time; time.sleep(2)" + script)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        program_search, "ProgramRunner", runner := Mock(side_effect=InterruptedError)
    )
    options = RunOptions(None, None, is_disposable=True, space=SearchSpace(batch_size="auto"))
    with pytest.raises(InterruptedError):
        tune_and_search(["job.py"], options, 60, lambda: None)
    patience = runner.call_args.args[5]
    assert patience > program_search.START_SECONDS + 2 * 2


def test_pinned_threads_and_persistence_reach_every_rank(tmp_path):
    step = (
        "torch.distributed.barrier();"
        " print(len(batch), torch.get_num_threads(), file=open(os.environ['RANK'], 'a'))"
    )
    knobs = ("batch_size=16", "threads=3", "persistent_workers=true", "num_workers=1")
    flags = [word for knob in (*knobs, "prefetch_factor=2") for word in ("--set", knob)]
    search(tmp_path, *flags, step=step, command=("--", sys.executable, *torchrun(), "job.py"))
    config = autotune.load(tmp_path / "loader.json")
    assert (config.batch_size, config.threads, config.persistent_workers) == (16, 3, True)
    assert all("16 3\n" in (tmp_path / rank).read_text() for rank in "01")


def test_a_step_that_takes_no_size_in_the_space_is_an_error(tmp_path):
    flags = ("--set", "batch_size=16", *NO_WORKERS)
    done = search(tmp_path, *flags, step="batch.view(8)", steps=60, code=2)
    assert "No setting in the space works" in done.stderr and "shape '[8]'" in done.stderr
    assert not (tmp_path / "loader.json").exists()


def test_a_signal_ends_the_search(tmp_path):
    step = "len(batch) > 8 and os.kill(os.getppid(), 15)"
    done = search(tmp_path, "--set", "batch_size=16", *NO_WORKERS, step=step, steps=60, code=-15)
    assert "nothing was saved" in done.stderr


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--set", "batch_size=auto"], "Add --tune-only"),
        (["--space", "full"], "Add --tune-only"),
        (["--tune-only", "--time-budget", "9"], "Leave it out"),
    ],
)
def test_bad_input(flags, fix):
    assert fix in cli("run", *flags, "job.py", code=2).stderr
