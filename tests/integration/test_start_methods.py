"""What users of macOS, Windows and Python 3.14 get."""

import threading

import pytest
from torch.utils.data import DataLoader

from autotune.platform import system
from kit import Slow, message, python, slow_loader, tune, write

pytestmark = pytest.mark.programs
ONE = {"num_workers": 1, "prefetch_factor": 2}


@pytest.mark.parametrize(("method", "run_step"), [("spawn", "child"), ("forkserver", "here")])
def test_a_lambda_collate_fn_is_named(method, run_step):
    loader = slow_loader(num_workers=1, multiprocessing_context=method, collate_fn=lambda b: b)
    result = tune(loader, run_step=run_step)
    assert result.config.num_workers == 0 and "lambda" in message(result, "unpicklable")


def test_a_batch_that_cannot_leave_its_worker_is_named():
    result = tune(slow_loader(collate_fn=lambda samples: lambda: samples), time_budget=20)
    assert result.config.num_workers == 0 and "lambda" in message(result, "unpicklable")


SCRIPT = """
    import multiprocessing, time
    import torch
    from torch.utils.data import DataLoader
    from kit import tune
    from autotune.platform import system

    class Defined(torch.utils.data.Dataset):
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            time.sleep(0.01)
            return index

    if {guard}:
        print("script ran")
        system.FORKS = {forks}
        multiprocessing.set_start_method("{method}", force=True)
        result = tune(DataLoader(Defined(), 4), space={space}, time_budget=200)
        print(result.config.num_workers, next(iter(result.loader)).tolist(), result)
"""


@pytest.mark.parametrize(
    ("method", "forks", "guarded"),
    [("fork", True, False), ("forkserver", True, True), ("spawn", False, True)],
)
def test_a_script_with_classes_of_its_own(tmp_path, method, forks, guarded):
    guard = "__name__ == '__main__'" if guarded else "True"
    source = SCRIPT.format(guard=guard, forks=forks, method=method, space=ONE)
    output = python(write(tmp_path / "train.py", source)).stdout
    assert output.count("script ran") == 1 and "1 [0, 1, 2, 3]" in output


def test_a_script_without_a_guard_is_told_that_spawned_workers_need_one(tmp_path):
    source = SCRIPT.format(guard="True", forks=True, method="spawn", space={"num_workers": [0, 1]})
    output = python(write(tmp_path / "train.py", source)).stdout
    assert "0 [0, 1, 2, 3]" in output and "__main__" in output


def test_a_fork_server_keeps_its_modules_and_its_start_is_no_part_of_an_epoch(tmp_path):
    write(tmp_path / "heavy.py", "import time, kit; time.sleep(5)")
    script = f"""
        import multiprocessing, sys, kit

        def collate(samples):
            assert "heavy" in sys.modules or not kit.get_worker_info()
            return len(samples)

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["heavy"])
            loader = kit.slow_loader(num_workers=1, multiprocessing_context="forkserver")
            loader.collate_fn = collate
            result = kit.tune(loader, space={ONE}, time_budget=200)
            print(min(t.timing.startup_seconds for t in result.trials if t.settings.num_workers))
    """
    assert float(python(write(tmp_path / "train.py", script), cwd=tmp_path).stdout) < 5


def test_without_fork_a_loader_that_does_not_pickle_is_timed_in_the_caller(monkeypatch):
    monkeypatch.setattr(system, "FORKS", False)
    data = Slow()
    data.lock = threading.Lock()
    result = tune(DataLoader(data, 8))
    assert result.config.num_workers == 0 and "lock" in message(result, "caller-only")


def test_spawned_workers_share_no_file_that_their_pickle_leaves_out(tmp_path):
    script = """
        from torch.utils.data import DataLoader
        from kit import Slow, codes, tune

        class Archive(Slow):
            def __getstate__(self):
                return {**vars(self), "file": None}

            def __getitem__(self, index):
                self.file = self.file or open(__file__, "rb")
                self.file.seek(index % 100)
                return super().__getitem__(self.file.read(1)[0])

        if __name__ == "__main__":
            (data := Archive()).file = open(__file__, "rb")
            loader = DataLoader(data, 8, num_workers=1, multiprocessing_context="spawn")
            print(*codes(tune(loader, space={"num_workers": [1, 2]}, time_budget=200)))
    """
    assert "fork-unsafe" not in python(write(tmp_path / "train.py", script)).stdout
