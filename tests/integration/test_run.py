"""`autotune run`, around programs that know nothing of it."""

import json
import signal
import subprocess
import sys

import pytest

import autotune
from kit import cli, environment, python, torchrun, write

pytestmark = pytest.mark.programs

TRAIN = """
    import json, os, sys
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, get_worker_info
    from kit import Slow, Training

    class Telling(Slow):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], get_worker_info() is not None

    if __name__ == "__main__":
        training, data, sampler = Training(), Telling(640), None
        if "RANK" in os.environ:
            torch.distributed.init_process_group("gloo")
            training.model = torch.nn.parallel.DistributedDataParallel(training.model)
            sampler = DistributedSampler(data)
        for epoch in range(int(sys.argv[1])):
            if sampler:
                sampler.set_epoch(epoch)
            for batch in DataLoader(data, 8, shuffle=sampler is None, sampler=sampler):
                training.step(batch)
            with torch.no_grad():
                held_out = list(DataLoader(Slow(64), 8))
        if os.environ.get("RANK", "0") == "0":
            weights = [parameter.tolist() for parameter in training.model.parameters()]
            print(json.dumps({"weights": weights, "workers": bool(batch[1][0])}))
"""


def test_a_plain_script_is_tuned_and_its_config_applied(tmp_path):
    write(tmp_path / "train.py", TRAIN)
    plain = json.loads(python("train.py", 2, cwd=tmp_path).stdout)
    tuned = cli("run", "-v", "-o", "loader.json", "train.py", 2, cwd=tmp_path)
    assert json.loads(tuned.stdout) == {**plain, "workers": True} != plain
    assert "samples/s" in tuned.stderr and "autotune.live.tuner: live trial" in tuned.stderr
    assert autotune.load(tmp_path / "loader.json").tuned_for.dataset == "Telling"
    assert autotune.load(tmp_path / "loader.json", name="eval").tuned_for.dataset == "Slow"
    applied = cli("run", "--config", "loader.json", "train.py", 2, cwd=tmp_path)
    assert applied.stdout == tuned.stdout and "samples/s" not in applied.stderr


def test_two_ranks_under_torchrun(tmp_path):
    write(tmp_path / "train.py", TRAIN)
    plain = json.loads(python(*torchrun(), "train.py", 1, cwd=tmp_path).stdout)
    tuned = cli("run", "--", sys.executable, *torchrun(), "train.py", 1, cwd=tmp_path)
    assert json.loads(tuned.stdout) == {**plain, "workers": True}
    assert tuned.stderr.count("== train") == 1 and "per process" in tuned.stderr


def test_tune_only_stops_the_program(tmp_path):
    write(tmp_path / "train.py", TRAIN)
    done = cli("run", "--tune-only", "-o", "loader.json", "train.py", 300, cwd=tmp_path)
    assert not done.stdout and autotune.load(tmp_path / "loader.json").num_workers > 0


def test_arguments_streams_code_and_sitecustomize_pass_through(tmp_path):
    write(tmp_path / "sitecustomize.py", "print('chained')")
    write(
        tmp_path / "echo.py",
        "import sys; print(sys.argv[1:], input(), 'torch' in sys.modules); exit(7)",
    )
    options = {"cwd": tmp_path, "stdin": "typed\n", "code": 7, "PYTHONPATH": str(tmp_path)}
    done = cli("run", "echo.py", "-o", "x", "--help", **options)
    assert done.stdout == "chained\nchained\n['-o', 'x', '--help'] typed False\n"
    assert "no DataLoader" in done.stderr


def test_signals_pass_through(tmp_path):
    script = """
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print("checkpoint", flush=True))
        print("ready", flush=True)
        for _ in range(1000):  # a signal just before one long sleep would wait for its end
            time.sleep(0.1)
    """
    command = [sys.executable, "-m", "autotune", "run", write(tmp_path / "job.py", script)]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout.readline() == "ready\n"
        program.send_signal(signal.SIGUSR1)
        assert program.stdout.readline() == "checkpoint\n"
        program.terminate()
        assert program.wait() == -signal.SIGTERM


def test_a_fault_in_the_hook_does_not_end_the_program(tmp_path):
    script = """
        import autotune.live.tuner, torch
        autotune.live.tuner.read_limits = None
        print(sum(torch.utils.data.DataLoader(range(10))).item())
    """
    done = cli("run", write(tmp_path / "job.py", script))
    assert done.stdout == "45\n" and "runs as given" in done.stderr
