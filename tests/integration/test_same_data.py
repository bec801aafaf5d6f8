"""No recommendation changes the samples of an epoch."""

import itertools
import math
import os
import random
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

import autotune
from autotune.checks.epoch_changes import other_change
from autotune.checks.worker_reads import read_samples
from autotune.machine.clock import SYSTEM_CLOCK
from autotune.machine.limits import read_limits
from autotune.process.supervisor import Supervisor
from kit import FEW, Slow, Stream, codes, message, tune

pytestmark = pytest.mark.slow

MORE = {"num_workers": [0, 1, 2, 4], "prefetch_factor": 2}


def indices(loader):
    return sorted(index for batch in loader for index in batch[1].tolist())


def test_a_stream_that_ignores_its_workers_gets_at_most_one(run_step):
    loader = DataLoader(Stream(), 8, num_workers=2)
    assert len(indices(loader)) == 240
    result = tune(loader, space=MORE, run_step=run_step)
    assert indices(result.loader) == list(range(120))
    assert "duplicated-samples" in codes(result) and result.speedup is None


def test_augmentation_does_not_hide_duplicates_in_a_long_stream():
    class Noisy(Stream):
        def __iter__(self):
            return ((x + torch.rand(4), i) for x, i in super().__iter__())

    result = tune(DataLoader(Noisy(100_000), 8), space=MORE)
    assert result.config.num_workers <= 1 and "duplicated-samples" in codes(result)


def test_pinning_a_count_that_duplicates_is_refused():
    with pytest.raises(autotune.TuneError, match="each worker repeats it"):
        tune(DataLoader(Stream(), 8), space={"num_workers": 2})


def test_a_stream_that_cannot_be_checked_keeps_its_workers():
    class Blank(IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.002)
                yield torch.zeros(2)

    result = tune(DataLoader(Blank(), 8), space=MORE)
    assert result.config.num_workers <= 1 and "unverified-data" in codes(result)


def test_a_count_that_loses_samples_is_not_used():
    class Lossy(Stream):
        def __iter__(self):
            info = get_worker_info()
            share = 122 // (info.num_workers if info else 1)
            return (self.data[share * (info.id if info else 0) + i] for i in range(share))

    result = tune(DataLoader(Lossy(), 8), space=MORE)
    assert indices(result.loader) == list(range(122)) and "changed-samples" in codes(result)


def test_two_shards_get_at_most_two_workers(run_step):
    result = tune(DataLoader(Stream(240, shards=2), 8), space=MORE, run_step=run_step)
    assert result.config.num_workers <= 2 and "too-few-shards" in codes(result)
    assert indices(result.loader) == list(range(240))


def test_an_endless_stream_of_ready_batches(run_step):
    class Batches(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            for number in itertools.count(*((info.id, info.num_workers) if info else ())):
                time.sleep(0.03)
                yield torch.full((16, 3), number), torch.zeros(16)

    result = tune(DataLoader(Batches(), batch_size=None), run_step=run_step)
    assert (result.loader.batch_size, result.config.num_workers) == (None, 2)
    assert {trial.timing.samples_per_batch for trial in result.trials} == {16}


class SharedFile(Slow):
    def __init__(self, path):
        super().__init__(200)
        path.write_bytes(bytes(range(200)))
        self.file = path.open("rb", buffering=0)

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.003)
        return torch.rand(1), (self.file.read(1) or b"\0")[0]


def test_a_file_opened_in_init_gets_no_workers(run_step, tmp_path):
    data = SharedFile(tmp_path / "data")
    data.file.seek(7)
    result = tune(DataLoader(data, 8, num_workers=2), run_step=run_step)
    assert data.file.tell() == 7
    assert "first read" in message(result, "fork-unsafe")
    assert indices(result.loader) == list(range(200))


def test_a_shared_file_is_seen_wherever_the_last_read_leaves_it(tmp_path):
    class InTurn(SharedFile):
        def __getitem__(self, index):
            os.lockf(self.turn, os.F_LOCK, 0)  # so that no sample shows it, as by luck
            try:
                return super().__getitem__(index)
            finally:
                os.lockf(self.turn, os.F_ULOCK, 0)

    data = InTurn(tmp_path / "data")
    data.turn = os.open(tmp_path / "turn", os.O_WRONLY | os.O_CREAT)
    data.file.seek(7)
    read = partial(read_samples, loader=DataLoader(data), workers=2, requests=[[1], [2], [6], [6]])
    with closing(Supervisor(read_limits(None), math.inf, SYSTEM_CLOCK)) as supervisor:
        assert supervisor.run(read, 60).moved_a_file
    os.close(data.turn)


def test_random_augmentation_is_no_fault():
    class Augmented(Slow):
        def __getitem__(self, index):
            noise = random.random() + np.random.rand() + torch.rand(4)
            return super().__getitem__(index)[0] + noise, np.random.default_rng().random()

    result = tune(DataLoader(Augmented(), 8))
    assert result.config.num_workers == 2
    assert not codes(result) & {"fork-unsafe", "repeated-augmentation"}


class Epochal(Slow):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index)[0] + self.epoch, index


def test_persistence_stays_off_for_a_dataset_with_set_epoch(run_step):
    space = {**FEW, "persistent_workers": "auto"}
    result = tune(DataLoader(Epochal(80), 8), space=space, run_step=run_step)
    assert result.config.persistent_workers is False and result.loader.dataset.epoch == 0


def test_persistent_workers_that_miss_set_epoch_are_reported():
    result = tune(DataLoader(Epochal(), 8, num_workers=2, persistent_workers=True))
    assert "set_epoch" in message(result, "stale-workers")


class OwnGenerator(Slow):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return super().__getitem__(index)[0] + self.rng.random(), index


def test_a_generator_that_workers_would_share(run_step):
    result = tune(DataLoader(OwnGenerator(), 8), run_step=run_step)
    assert result.config.num_workers == 0 and "repeated-augmentation" in codes(result)


def test_a_generator_that_is_reseeded_in_workers_is_fine():
    def reseed(worker):
        get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)

    result = tune(DataLoader(OwnGenerator(), 8, worker_init_fn=reseed))
    assert result.config.num_workers == 2 and "repeated-augmentation" not in codes(result)


def test_a_collate_fn_is_checked_like_the_dataset(tmp_path):
    file, rng, ids = SharedFile(tmp_path / "data"), np.random.default_rng(0), {}
    collates = [
        ("fork-unsafe", lambda samples: [file[index][1] for _, index in samples]),
        ("fork-unsafe", lambda samples: [ids.setdefault(index, len(ids)) for _, index in samples]),
        ("repeated-augmentation", lambda samples: rng.random(len(samples))),
    ]
    for code, collate in collates:
        result = tune(DataLoader(Slow(200), 8, collate_fn=collate))
        assert result.config.num_workers == 0 and code in codes(result)


def test_a_generator_that_is_seeded_by_the_sample_is_fine():
    class Seeded(Slow):
        def __init__(self):
            super().__init__()
            self.rng = random.Random()

        def __getitem__(self, index):
            self.rng.seed(index)
            return super().__getitem__(index)[0] + self.rng.random(), get_worker_info() is None

    assert tune(DataLoader(Seeded(), 8)).config.num_workers == 2


def test_a_stream_whose_workers_draw_alike_is_reported():
    class Noisy(Stream):
        def __iter__(self):
            return ((x + self.rng.random(), i) for x, i in super().__iter__())

    stream = Noisy(shards=2)
    stream.rng = random.Random(0)
    assert "repeated-augmentation" in codes(tune(DataLoader(stream, 8)))


def test_workers_that_each_shuffle_a_whole_stream():
    class Shuffled(Stream):
        def __iter__(self):
            info = get_worker_info()
            order = random.Random(info and info.num_workers + info.id).sample(range(1500), 1500)
            return map(self.data.__getitem__, order)

    result = tune(DataLoader(Shuffled(), 8))
    assert result.config.num_workers == 0 and "duplicated-samples" in codes(result)


@pytest.mark.parametrize(("shards", "workers"), [(None, 0), (2, 2)])
def test_a_later_part_of_a_long_chain_is_checked_too(shards, workers):
    result = tune(DataLoader(ChainDataset([Stream(9000, shards=2), Stream(9000, shards)]), 8))
    assert result.config.num_workers == workers
    assert ("duplicated-samples" in codes(result)) == (shards is None)


def test_a_later_part_of_a_chain_that_fails_in_workers_gets_none():
    class MainOnly(Stream):
        def __iter__(self):
            if get_worker_info():
                raise ConnectionError("opened elsewhere")
            return super().__iter__()

    result = tune(DataLoader(ChainDataset([Stream(9000, shards=2), MainOnly(9000)]), 8), space=MORE)
    assert result.config.num_workers == 0
    assert "opened elsewhere" in message(result, "unverified-data")


def test_a_dataset_that_reads_on_from_a_cursor_gets_no_workers(run_step):
    class Cursor(Slow):
        position = -1

        def __getitem__(self, index):
            self.position += 1
            return super().__getitem__(self.position)

    assert indices(DataLoader(Cursor(96), 8, num_workers=2)) != list(range(96))
    result = tune(DataLoader(Cursor(96), 8), run_step=run_step)
    assert indices(result.loader) == list(range(96)) and "fork-unsafe" in codes(result)


@pytest.mark.parametrize(
    ("init", "repeats"),
    [
        (lambda worker: np.random.seed(0), True),
        (np.random.seed, False),
        (lambda worker: random.seed(0), False),  # nothing draws from that one
    ],
)
def test_a_worker_init_fn_that_seeds_all_workers_alike(init, repeats):
    class Noisy(Slow):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + np.random.rand(), index

    result = tune(DataLoader(Noisy(), 8, worker_init_fn=init))
    assert ("repeated-augmentation" in codes(result)) == repeats
    assert result.config.num_workers == (0 if repeats else 2)


class Resampled(Slow):
    offset = 0

    def resample(self):
        self.offset += 1

    def __getitem__(self, index):
        return super().__getitem__(index + self.offset)


class Assigned(Slow):
    def __getitem__(self, index):
        return super().__getitem__(index + self.current_epoch)


class Prepared(Resampled):
    def __init__(self):
        super().__init__()
        self.resample()


def test_other_ways_to_change_a_dataset_keep_persistence_off():
    found = [other_change(DataLoader(kind())) for kind in (Resampled, Assigned, Prepared, Slow)]
    assert found == ["Resampled.resample", "Assigned.current_epoch", None, None]
    result = tune(DataLoader(Resampled(80), 8), space={**FEW, "persistent_workers": "auto"})
    assert result.config.persistent_workers is False
