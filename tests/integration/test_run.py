"""`autotune run`, around programs that know nothing of it."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import autotune
from autotune.process.cleanup import is_alive
from kit import cli, environment, python, torchrun, wait_for, write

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
    plain = json.loads(python(*torchrun(), "train.py", 3, cwd=tmp_path).stdout)
    tuned = cli("run", "--", sys.executable, *torchrun(), "train.py", 3, cwd=tmp_path)
    assert json.loads(tuned.stdout) == {**plain, "workers": True}
    assert tuned.stderr.count("== train") == 1 and "per process" in tuned.stderr


def test_tune_only_stops_the_program(tmp_path):
    write(tmp_path / "train.py", TRAIN)
    done = cli("run", "--tune-only", "-o", "loader.json", "train.py", 300, cwd=tmp_path)
    assert not done.stdout and autotune.load(tmp_path / "loader.json").num_workers > 0


def test_tune_only_lets_a_cache_fill_and_says_nothing_of_the_whole_program(tmp_path):
    script = """
        import time, torch
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 640
            def __getitem__(self, index):
                time.sleep(0.005)
                return torch.full((8,), index)
        loader = torch.utils.data.DataLoader(Slow(), 4, shuffle=True, num_workers=1)
        while True:
            for batch in loader:
                time.sleep(0.01)
    """
    write(tmp_path / "train.py", script)
    flags = "--tune-only", "--space", "fast", "--set", "num_workers=1,2", "--set", "read_threads=0"
    said = " ".join(cli("run", *flags, "train.py", cwd=tmp_path).stderr.split())
    assert "later epochs run at" in said and "whole program" not in said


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


COUNTING = """
    import os, signal, time
    count = []
    signal.signal(signal.SIGTERM, lambda *_: count.append(1))
    signal.signal(signal.SIGUSR2, lambda *_: (print(len(count), flush=True), os._exit(0)))
    print(os.getpid(), os.environ["AUTOTUNE_RUN"], flush=True)
    for _ in range(2000):
        time.sleep(0.05)
"""


def start(script, tmp_path, **variables):
    command = [sys.executable, "-m", "autotune", "run", write(tmp_path / "job.py", script)]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    # A shell's background job starts with Ctrl-C ignored.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, env=environment(**variables), **options)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(send, tmp_path):
    with start(COUNTING, tmp_path) as launcher:
        pid, _ = launcher.stdout.readline().split()
        [helper] = (p for p in psutil.Process(launcher.pid).children() if p.pid != int(pid))
        wait_for(lambda: helper.status() == psutil.STATUS_SLEEPING)
        send(launcher.pid, signal.SIGTERM)
        time.sleep(1)  # for a second copy to come
        launcher.send_signal(signal.SIGUSR2)
        assert launcher.stdout.readline() == "1\n"


def test_killing_the_command_ends_the_training(tmp_path):
    with start(COUNTING, tmp_path) as launcher:
        pid, folder = launcher.stdout.readline().split()
        program = psutil.Process(int(pid))
        launcher.kill()
    wait_for(lambda: not is_alive(program) and not os.path.exists(folder))


@pytest.mark.parametrize("batches", [0, 1, 30], ids=["in the checks", "measuring", "with workers"])
def test_ctrl_c_leaves_nothing(batches, tmp_path):
    script = f"""
        import os, signal, torch
        from kit import Rows, slow

        group, first = os.getpgrp(), os.getpid()

        def read(index):
            if {batches} == 0 and os.getpid() != first:
                os.mkdir(__file__ + ".once")
                os.killpg(group, signal.SIGINT)
            return slow(index, 0.01)

        for number, _ in enumerate(torch.utils.data.DataLoader(Rows(4000, read), 4), 1):
            if number == {batches}:
                os.killpg(group, signal.SIGINT)
    """
    (temporary := tmp_path / "temporary").mkdir()
    with start(script, tmp_path, TMPDIR=str(temporary)) as launcher:
        assert launcher.wait() == -signal.SIGINT
    left = [p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in str(p.info["cmdline"])]
    assert not left and not list(temporary.iterdir())


def test_a_temporary_folder_that_vanishes(tmp_path):
    script = """
        import os, shutil, torch
        from kit import Rows

        for epoch in range(3):
            total = 0
            for batch in torch.utils.data.DataLoader(Rows(400), 4):
                shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
                total += batch.sum().item()
            print(total)
    """
    (temporary := tmp_path / "temporary").mkdir()
    done = cli("run", write(tmp_path / "job.py", script), TMPDIR=str(temporary))
    assert done.stdout == "79800\n" * 3 and "== train" in done.stderr


def test_a_script_with_no_main_guard_runs_once_and_keeps_its_start_method_open(tmp_path):
    script = """
        import multiprocessing, torch
        from kit import Rows, slow

        def epoch():
            read = lambda index: slow(torch.utils.data.get_worker_info() is not None, 0.008)
            print(bool(list(torch.utils.data.DataLoader(Rows(240, read), 4))[-1][0]))

        print("started", file=open("log", "a"))
        epoch()
        multiprocessing.set_start_method("spawn")
        epoch()
    """
    write(tmp_path / "job.py", script)
    for flags in (["-o", "loader.json"], ["--config", "loader.json"]):
        assert cli("run", *flags, "job.py", cwd=tmp_path).stdout == "True\nTrue\n"
    assert (tmp_path / "log").read_text() == "started\n" * 2


def test_a_fault_in_the_hook_does_not_end_the_program(tmp_path):
    script = """
        import autotune.live.tuner, torch
        autotune.live.tuner.read_limits = None
        print(sum(torch.utils.data.DataLoader(range(10))).item())
    """
    done = cli("run", write(tmp_path / "job.py", script))
    assert done.stdout == "45\n" and "runs as given" in done.stderr


def test_a_late_fall_back_is_named_as_the_reason_for_no_report(tmp_path):
    script = """
        import itertools, time, torch

        class Data(torch.utils.data.Dataset):
            scale = 1
            def __len__(self): return 10**6
            def __getitem__(self, index):
                time.sleep(0.005)
                return self.scale, torch.utils.data.get_worker_info() is not None

        in_workers = 0
        for scales, is_in_a_worker in torch.utils.data.DataLoader(data := Data(), 4):
            in_workers += int(is_in_a_worker[0])
            if scales[0] == 2:
                break
            if in_workers == 300:
                data.scale = 2
    """
    done = cli("run", "--set", "num_workers=0,2", write(tmp_path / "job.py", script))
    assert "measured since it went back to your settings" in " ".join(done.stderr.split())


def test_added_workers_find_what_a_read_imports_already_there(tmp_path):
    script = """
        import os, sys, time, torch

        class Data(torch.utils.data.Dataset):
            was_there = None
            def __len__(self): return 200
            def __getitem__(self, index):
                if self.was_there is None:
                    self.was_there = ["ftplib" in sys.modules, open(__file__)]  # keeps reads out
                import ftplib
                time.sleep(0.005)
                return self.was_there[0], torch.utils.data.get_worker_info() is not None

        assert "ftplib" not in sys.modules
        *_, last = torch.utils.data.DataLoader(Data(), 4)
        print([bool(column[0]) for column in last])
    """
    assert cli("run", write(tmp_path / "job.py", script)).stdout.strip() == "[True, True]"
