"""The training begins before its checks are in. A file holds the checks up, so no clock does."""

import gc
import math
import os
import random
import socket
import sys
import time
from dataclasses import replace
from functools import partial
from multiprocessing import Value
from pathlib import Path

import faults
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from autotune.checks import preflight
from autotune.platform import system
from kit import QUICK_LIVE, Rows, adaptive, python, slow, wait_for, write

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not system.FORKS, reason="it needs a fork")]
NEVER_WAITS = replace(QUICK_LIVE, head_start=math.inf)


@pytest.fixture(autouse=True)
def checks_end_when_the_test_says(monkeypatch):
    monkeypatch.delenv("CHECKS", raising=False)


class Gated(Dataset):
    """In the workers of a check, which have a session of their own, reads wait for the gate."""

    def __init__(self, gate, fails=False, draws=True):
        self.gate, self.session, self.fails, self.draws = str(gate), os.getsid(0), fails, draws
        self.scale = 1

    def __len__(self):
        return 160

    def __getitem__(self, index):
        if get_worker_info() and os.getsid(0) != self.session:
            while not os.path.exists(self.gate):
                time.sleep(0.01)
            assert not self.fails
        return slow(index * self.scale, 0.002), random.random() if self.draws else 0.0


def let_the_checks_end(loader, gate):
    Path(gate).touch()
    wait_for(loader._autotune_tuner.head_start.has_verdict)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(("workers", "space"), [(0, None), (1, "fast"), (2, None)])
def test_when_the_verdict_comes_changes_no_number(tmp_path, workers, space, fails):
    def train(verdict_at):
        torch.manual_seed(0)
        random.seed(0)
        data = Gated(gate := tmp_path / str(verdict_at), fails)
        plain = DataLoader(data, 4, shuffle=True, num_workers=workers)
        loader, seen = adaptive(plain, space=space, _policy=NEVER_WAITS), []
        for _ in range(3):
            for batch in loader:
                seen.append([column.tolist() for column in batch])
                if len(seen) == verdict_at or (
                    len(seen) == 100 and loader._autotune_tuner.head_start
                ):
                    let_the_checks_end(loader, gate)
        tuner = loader._autotune_tuner
        assert tuner.checks.probe and bool(tuner.why_untuned) == fails
        return seen, random.random()

    assert train(1) == train(40) == train(55)


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.parametrize("verdict_at", [1, 40, 55])
def test_an_exact_loader_with_workers_begins_at_once(tmp_path, verdict_at, draws):
    def train(wrap):
        torch.manual_seed(0)
        data = Gated(gate := tmp_path / "gate", draws=draws)
        loader, seen = wrap(DataLoader(data, 4, shuffle=True, num_workers=1)), []
        for _ in range(3):
            for batch in loader:
                seen.append([column.tolist() for column in batch])
                if len(seen) == verdict_at and type(loader) is not DataLoader:
                    let_the_checks_end(loader, gate)
        return seen, torch.rand(())

    exact = partial(adaptive, space="fast", exact=True, _policy=NEVER_WAITS)
    assert train(exact) == train(lambda loader: loader)


@pytest.mark.parametrize(("workers", "unchecked"), [(0, 20), (1, 40)])
def test_only_a_loop_with_no_workers_waits_for_its_checks(tmp_path, workers, unchecked):
    plain = DataLoader(Gated(gate := tmp_path / "gate"), 4, num_workers=workers)
    loader = adaptive(plain, _policy=replace(QUICK_LIVE, head_start=0.5))
    for number, _ in enumerate(loader, 1):
        assert (loader._autotune_tuner.checks.probe is None) == (number <= unchecked)
        if number == unchecked:
            gate.touch()


def test_a_survey_of_a_dataset_that_has_changed_since_is_not_used(tmp_path):
    data = Gated(gate := tmp_path / "gate", draws=False)
    loader = adaptive(DataLoader(data, 4, num_workers=1), space="fast", _policy=NEVER_WAITS)
    assert [batch[0][1].item() for batch in loader][:2] == [1, 5]
    data.scale, data.draws = 3, True
    let_the_checks_end(loader, gate)
    first, second = (list(loader) for _ in range(2))
    assert loader._autotune_tuner.workload.shortcuts.cut != "whole"
    assert first[0][0].tolist() == second[0][0].tolist() == [0, 3, 6, 9]
    assert first[0][1].tolist() != second[0][1].tolist()


def test_a_read_that_would_keep_workers_out_is_not_made_here():
    class Opens(Dataset):
        file = None

        def __len__(self):
            return 80

        def __getitem__(self, index):
            self.file = self.file or open(__file__, "rb")  # noqa: SIM115
            return slow(os.pread(self.file.fileno(), 1, index)[0], 0.005)

    loader = adaptive(DataLoader(data := Opens(), 4), _policy=NEVER_WAITS)
    assert len(list(loader)) == 20 and data.file is None


def test_checks_do_not_run_beside_reads_of_shared_memory():
    epoch = Value("i", 0)
    loader = adaptive(
        DataLoader(Rows(80, lambda index: index + epoch.value), 4, num_workers=1),
        _policy=NEVER_WAITS,
    )
    next(iter(loader))
    assert loader._autotune_tuner.checks.probe


def test_which_check_ends_first_changes_no_number(tmp_path):
    session, failed = os.getsid(0), tmp_path / "failed"

    def train(profile_waits):
        def read(index):
            if get_worker_info():
                os.makedirs(failed, exist_ok=True)
                raise RuntimeError
            if profile_waits and os.getsid(0) != session:
                wait_for(failed.exists)
                time.sleep(0.1)
            return random.random()

        random.seed(0)
        return [
            batch.tolist() for batch in adaptive(DataLoader(Rows(40, read), 4), _policy=NEVER_WAITS)
        ]

    assert train(True) == train(False)


def test_a_file_that_goes_while_the_checks_run_is_not_blamed_on_workers(tmp_path):
    class Rotated(Gated):
        def __getitem__(self, index):
            return super().__getitem__(index), len(Path(self.shard).read_bytes())

    data = Rotated(gate := tmp_path / "gate")
    data.shard = str(write(tmp_path / "first", "1"))
    loader = adaptive(DataLoader(data, 4, num_workers=1), _policy=NEVER_WAITS)
    list(loader)
    os.rename(data.shard, tmp_path / "second")
    data.shard = str(tmp_path / "second")
    for _ in range(2):
        let_the_checks_end(loader, gate)
        list(loader)
        if not loader._autotune_tuner.head_start:
            break
    assert loader._autotune_tuner.checks.probe and not loader._autotune_tuner.why_untuned


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mode", ["w", "w+"])
def test_what_the_program_closes_after_a_pass_is_free(tmp_path, workers, mode):
    import fcntl

    plain = DataLoader(Gated(tmp_path / "never"), 4, num_workers=workers)
    loader, address = adaptive(plain, space="fast", _policy=NEVER_WAITS), f"\0{tmp_path}"
    for _ in range(2):
        with open(tmp_path / "output", mode) as file, socket.socket(socket.AF_UNIX) as server:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            server.bind(address)
            server.listen()
            assert len(list(loader)) == 40 and loader._autotune_tuner.head_start


def test_dropping_the_loader_ends_its_checks(tmp_path):
    with faults.leaving_nothing():
        loader = adaptive(DataLoader(Gated(tmp_path / "never"), 4), _policy=NEVER_WAITS)
        next(iter(loader))
        assert loader._autotune_tuner.head_start
        del loader
        gc.collect()


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("os.kill(os.getpid(), 9)", -9)])
def test_the_checks_end_with_the_program(ending, code):
    with faults.leaving_nothing() as folder:
        script = f"""
            import os, sys
            sys.path += [{str(Path(__file__).parent)!r}, {str(Path(faults.__file__).parent)!r}]
            from test_head_start import *
            batches = iter(adaptive(DataLoader(Gated("never"), 4), _policy=NEVER_WAITS))
            next(batches)
            assert batches._tuner.head_start
            {ending}
        """
        python(write(folder / "train.py", script), code=code, TMPDIR=str(folder))


def test_a_worker_whose_parent_dies_as_it_starts_does_not_stay(tmp_path):
    script = """
        import os, time
        from torch.utils.data import DataLoader
        from autotune.engine.stages import with_stages

        def end_the_parent(worker, parent=os.getpid()):
            os.kill(parent, 9)
            while os.getppid() == parent:
                time.sleep(0.01)

        list(DataLoader(range(8), num_workers=1, worker_init_fn=with_stages(end_the_parent)))
    """
    python(write(tmp_path / "train.py", script), code=-9)  # which waits for its output to end


def test_an_epoch_with_the_knobs_of_a_head_start_is_not_timed_as_the_users(tmp_path):
    plain = DataLoader(Gated(gate := tmp_path / "gate"), 4, num_workers=1)
    loader = adaptive(plain, space="fast", _policy=NEVER_WAITS)
    for _ in range(3):
        assert len(list(loader)) == 40
    tuner = loader._autotune_tuner
    assert tuner.stopwatch.samples_per_batch() == 4
    assert not tuner.stopwatch.later_epochs(tuner.given, 0)
    let_the_checks_end(loader, gate)


def test_the_checks_import_a_reads_library_twice_in_all(tmp_path, monkeypatch):
    """To learn of it, and for all the other checks."""

    class Noting:
        def find_spec(self, name, *where):
            if name == "ftplib" and os.getpid() != program:
                with open(tmp_path / "imports", "a") as log:
                    log.write("x")

    def read(index):
        import ftplib

        return slow(ftplib.FTP_PORT)

    program = os.getpid()
    monkeypatch.setattr(preflight, "LEAD_SECONDS", 60.0)
    monkeypatch.setattr(sys, "meta_path", [Noting(), *sys.meta_path])
    monkeypatch.delitem(sys.modules, "ftplib", raising=False)
    loader = adaptive(DataLoader(Rows(160, read), 4), space="fast", _policy=NEVER_WAITS)
    next(iter(loader))
    wait_for(loader._autotune_tuner.head_start.has_verdict)
    assert (tmp_path / "imports").read_text() == "xx"
