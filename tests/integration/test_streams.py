"""Streams under `adaptive` and `autotune run`: tuned between epochs, where the samples stay."""

import gc
import math
import os
import random
import time
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import autotune
from kit import QUICK_LIVE, adaptive, cli, slow, write

pytestmark = pytest.mark.slow

UP_TO_FOUR = {"num_workers": [0, 2, 4], "prefetch_factor": 2}


class Split(IterableDataset):
    def __init__(self, length=96):
        self.length = length

    def numbers(self, worker, workers):
        return range(worker, self.length, workers)

    def __iter__(self):
        info = get_worker_info()
        for number in self.numbers(*((info.id, info.num_workers) if info else (0, 1))):
            yield slow(number, 0.005)


def with_workers(numbers):
    return torch.tensor(numbers), getattr(get_worker_info(), "num_workers", 0)


def epochs(data, count=3, after_batch=None, space=UP_TO_FOUR, **options):
    """Of each: its sorted samples, and its worker count."""
    loader, seen = (
        adaptive(DataLoader(data, 4, collate_fn=with_workers, **options), space=space),
        [],
    )
    for _ in range(count):
        numbers = []
        for batch, workers in loader:
            numbers += batch.tolist()
            assert autotune.metrics(loader)["loader/workers"] == workers
            after_batch(data) if after_batch else time.sleep(0.001)
        seen.append((sorted(numbers), workers))
    return [numbers for numbers, _ in seen], [workers for _, workers in seen]


@pytest.mark.parametrize("given", [0, 1])
def test_a_split_stream_gets_workers_from_its_second_epoch(given, capsys):
    samples, workers = epochs(Split(), num_workers=given)
    assert samples == [list(range(96))] * 3
    assert workers[0] == given and workers[1] > 1
    assert "order" in capsys.readouterr().err


def test_the_first_epoch_draws_as_a_plain_loader_does():
    states = []
    for wrap in (adaptive, lambda loader: loader):
        torch.manual_seed(0)
        batches = [batch.tolist() for batch in wrap(DataLoader(Split(32), 4, num_workers=2))]
        states.append((batches, torch.rand(1).item()))
    assert states[0] == states[1]


class Unsplit(Split):
    def numbers(self, worker, workers):
        return range(self.length)


class Lossy(Split):
    def numbers(self, worker, workers):
        each = self.length // workers
        return range(worker * each, (worker + 1) * each)


class Sized(Split):
    def __len__(self):
        return self.length


@pytest.mark.parametrize(
    "data", [Unsplit(), Lossy(401), Sized(100)], ids=lambda d: type(d).__name__
)
def test_no_count_is_used_that_changes_the_samples_or_a_known_length(data, capsys):
    samples, workers = epochs(data, 2)
    assert samples == [list(range(data.length))] * 2 and workers == [0, 0]
    assert "-samples: " in capsys.readouterr().err


class CountsEpochs(Split):
    epoch = 0

    def __iter__(self):
        for number in super().__iter__():
            yield number + 1000 * self.epoch
        self.epoch += 1


class OwnGenerator(Split):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def __iter__(self):
        offset = self.generator.randrange(10**6)
        return (number + offset for number in super().__iter__())


class GoesOn(Split):
    def __init__(self):
        super().__init__()
        self.offsets = iter(range(0, 10**6, 1000))

    def __iter__(self):
        offset = next(self.offsets)
        return (number + offset for number in super().__iter__())


@pytest.mark.parametrize("kind", [CountsEpochs, OwnGenerator, GoesOn])
def test_a_stream_whose_state_moves_on_gets_no_workers(kind):
    plain = DataLoader(kind(), 4)
    expected = [sorted(n for batch in plain for n in batch.tolist()) for _ in range(3)]
    assert epochs(kind()) == (expected, [0, 0, 0])


def test_a_stream_that_the_loop_changes_or_saves_gets_no_workers(capsys):
    class Steered(Split):
        pace = 0

        def numbers(self, worker, workers):
            return (number + 0 * self.pace for number in super().numbers(worker, workers))

        def state_dict(self):
            return {}

    usual = Steered.state_dict
    assert epochs(Steered(), 2, lambda data: vars(data).update(pace=data.pace + 1))[1] == [0, 0]
    assert "changed-in-loop" in capsys.readouterr().err
    assert epochs(Steered(), 2)[1][1] > 0
    assert epochs(Steered(), 2, lambda data: data.state_dict())[1] == [0, 0]
    gc.collect()
    assert Steered.state_dict is usual


class Halves(Split):
    shuffles = False

    def numbers(self, worker, workers):
        order, share = list(range(self.length)), self.length // workers
        if self.shuffles:
            random.shuffle(order)
        return order[worker * share :][:share]


@pytest.mark.parametrize("given", [0, 1])
@pytest.mark.parametrize(("name", "value"), [("shuffles", True), ("length", 99)])
def test_a_stream_that_is_changed_between_epochs_is_checked_again(given, name, value):
    plain = DataLoader(data := Halves(), 4, collate_fn=with_workers, num_workers=given)
    loader, counts = adaptive(plain, space=UP_TO_FOUR), []
    for epoch in range(4):
        if epoch == 2:
            setattr(data, name, value)
        batches = list(loader)
        assert sorted(torch.cat([one for one, _ in batches]).tolist()) == list(range(data.length))
        counts.append(batches[0][1])
    assert counts[1] > 1 and counts[2:] == [given] * 2


def test_a_stream_that_gains_a_file_has_the_users_workers_for_an_epoch(tmp_path):
    class Shards(Split):
        def numbers(self, worker, workers):
            share = len(names := sorted(os.listdir(tmp_path))) // workers
            return [4 * int(name) + n for name in names[worker * share :][:share] for n in range(4)]

    loader = adaptive(
        DataLoader(Shards(), 4, collate_fn=with_workers, num_workers=1), space=UP_TO_FOUR
    )
    counts = []
    for shards in (24, 24, 25, 28, 28):
        for number in range(shards):
            (tmp_path / str(number)).touch()
        batches = list(loader)
        assert sorted(torch.cat([one for one, _ in batches]).tolist()) == list(range(4 * shards))
        counts.append(batches[0][1])
    assert [count > 1 for count in counts] == [False, True, False, False, True]


@pytest.mark.parametrize("is_worth_it", [True, False])
def test_a_new_epochs_number_costs_a_check_or_else_the_workers(is_worth_it):
    plain = DataLoader(data := Split(), 4, collate_fn=with_workers, num_workers=1)
    data.numbers = lambda worker, workers: range(data.epoch + worker, data.epoch + 96, workers)
    policy = replace(QUICK_LIVE, lost_to_stream_checks=math.inf if is_worth_it else -math.inf)
    loader = adaptive(plain, space=UP_TO_FOUR, _policy=policy)
    for data.epoch in (0, 0, 7):
        batches = list(loader)
    assert min(one.min() for one, _ in batches) == 7 and (batches[0][1] > 1) == is_worth_it


def test_epochs_that_are_cut_short_keep_their_samples():
    loader = adaptive(DataLoader(Split(10**6), 4))
    for _ in range(3):
        taken = [batch for _, batch in zip(range(30), loader, strict=False)]
        assert torch.cat(taken).tolist() == list(range(120))


def test_a_loss_that_only_the_training_shows_ends_the_tuning(capsys):
    class Shrinking(Split):
        def numbers(self, worker, workers):
            return range(worker, self.length - (workers > 1 and os.getppid() == trainer), workers)

    trainer = os.getpid()
    samples, workers = epochs(Shrinking())
    assert list(map(len, samples)) == [96, 95, 96] and workers[2] == 0
    assert "gave 95 samples an epoch, not 96" in capsys.readouterr().err


def test_a_worker_that_fails_in_mid_epoch_loses_no_sample(tmp_path, capsys):
    class Fragile(Split):
        def __iter__(self):
            for number in super().__iter__():
                if get_worker_info() and number > 80 and (tmp_path / "fail").exists():
                    raise OSError("too many connections")
                yield number

    def fail_from_now_on(data):
        if len(taken) == 24:
            (tmp_path / "fail").touch()
        taken.append(data)

    taken = []
    samples, workers = epochs(Fragile(), 3, fail_from_now_on)
    assert samples == [list(range(96))] * 3
    assert workers == [0, 0, 0] and "going back" in capsys.readouterr().err


def test_a_stream_with_no_workers_gets_them_only_if_asked(capsys):
    assert epochs(Split(), 2, space=None)[1] == epochs(Split(), 2, space="low-memory")[1] == [0, 0]
    assert "--set num_workers=" in capsys.readouterr().err
    assert epochs(Split(), 2, space=None, num_workers=1)[1][1] > 1


def test_samples_that_could_not_be_found_again_keep_their_workers(capsys):
    class Noisy(Split):
        def __iter__(self):
            return (number + random.random() for number in super().__iter__())

    assert epochs(Noisy(), 2, space=None, num_workers=1)[1] == [1, 1]
    assert "found again" in capsys.readouterr().err


SCRIPT = """
    import time, kit
    for _ in range({epochs}):
        seen = []
        for _, numbers in kit.DataLoader(kit.Stream({length}, shards=2), 8):
            seen += numbers.tolist()
            time.sleep(0.002)
        print(sorted(seen) == list(range({length})), seen == sorted(seen))
"""


@pytest.mark.programs
def test_run_tunes_a_stream_that_is_built_anew_each_epoch(tmp_path):
    write(tmp_path / "job.py", SCRIPT.format(epochs=2, length=480))
    done = cli("run", "--set", "num_workers=0..4", "-o", "loader.json", "job.py", cwd=tmp_path)
    assert done.stdout == "True True\nTrue False\n" and "stream-order" in done.stderr
    assert autotune.load(tmp_path / "loader.json").num_workers == 2
    applied = cli("run", "--config", "loader.json", "job.py", cwd=tmp_path)
    assert applied.stdout == "True False\n" * 2


@pytest.mark.programs
def test_tune_only_does_not_wait_for_the_end_of_a_long_stream(tmp_path):
    write(tmp_path / "job.py", SCRIPT.format(epochs=1, length=10**6))
    done = cli("run", "--tune-only", "-o", "loader.json", "job.py", cwd=tmp_path)
    assert not done.stdout and autotune.load(tmp_path / "loader.json").num_workers == 2
