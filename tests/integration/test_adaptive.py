import io
import itertools
import multiprocessing
import os
import pickle
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from test_same_data import OwnGenerator, SharedFile
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info

import autotune
from autotune.live import dispatch
from autotune.live.switch_price import SwitchPrice
from autotune.live.tuner import LiveTuner
from autotune.search.policy import SearchPolicy
from kit import FailsInWorkers, Slow, Stream, adaptive, slow_loader


class Scripted(LiveTuner):
    """Stands in for the search: the test says when to switch."""

    def needs_preflight(self, state):
        return False

    def effort_for(self, settings):
        return None

    def repays_a_switch(self, batches_left):
        return True


SAMPLERS = {
    "random": lambda size, generator: data.RandomSampler(range(size), generator=generator),
    "weighted": lambda size, generator: data.WeightedRandomSampler([1.0] * size, size),
    "subset": lambda size, generator: data.SubsetRandomSampler(range(size), generator),
    "ranks": lambda size, generator: data.DistributedSampler(range(size), 2, 1),
    "plain": lambda size, generator: None,
}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    sampler=st.sampled_from(list(SAMPLERS)),
    size=st.integers(40, 90),
    batch_size=st.none() | st.integers(1, 5),
    flags=st.tuples(*[st.booleans()] * 5),
    switches=st.dictionaries(st.integers(0, 40), st.tuples(*[st.integers(1, 2)] * 2), max_size=3),
)
def test_batches_and_random_state_match_whenever_it_switches(
    sampler, size, batch_size, flags, switches
):
    drop_last, has_workers, persistent, own_generator, overlap = flags

    def train(is_adaptive):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(5) if own_generator else None
        loader = DataLoader(
            range(size),
            batch_size,
            sampler=SAMPLERS[sampler](size, generator),
            drop_last=drop_last and batch_size is not None,
            num_workers=int(has_workers),
            persistent_workers=has_workers and persistent,
            generator=generator,
            collate_fn=str,
        )
        tuner, seen = Scripted(None, None), []
        tuner.price = SwitchPrice(may_overlap=overlap)
        for epoch in range(3):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            batches = dispatch.iterate(loader, tuner, iter, False) if is_adaptive else iter(loader)
            for batch in itertools.islice(batches, 1 if epoch == 1 else None):
                seen.append((batch, torch.rand(1).item()))
                if is_adaptive and len(seen) in switches:
                    workers, prefetch = switches[len(seen)]
                    tuner.wanted = tuner.given.change(num_workers=workers, prefetch_factor=prefetch)
                    batches._switch()
        return seen

    assert train(is_adaptive=True) == train(is_adaptive=False)


class Telling(Slow):
    """Each sample says how many workers there were."""

    def __getitem__(self, index):
        info = get_worker_info()
        return info.num_workers if info else 0, super().__getitem__(index)[1]


def run_epochs(loader, count=1, step=0.002):
    torch.manual_seed(0)
    batches = []
    for batch in itertools.chain.from_iterable(itertools.repeat(loader, count)):
        time.sleep(step)
        batches.append(batch)
    return batches


def test_it_adds_workers_keeps_the_order_and_remembers(tmp_path, capsys):
    def build():
        return DataLoader(Telling(1200, 0.012), 4, shuffle=True)

    before = multiprocessing.active_children()
    loader = autotune.adaptive(build(), cache=tmp_path)
    assert isinstance(loader, DataLoader) and len(loader) == len(iter(loader)) == 300
    next(iter(loader))
    assert multiprocessing.active_children() == before
    batches = run_epochs(loader, 3, step=0.01)
    plain = run_epochs(DataLoader(Telling(1200, 0), 4, shuffle=True), 3, step=0)
    assert [b[1].tolist() for b in batches] == [b[1].tolist() for b in plain]
    assert (
        batches[0][0].max() == 0 < batches[-1][0].min() and "settled on" in capsys.readouterr().err
    )

    [entry] = tmp_path.iterdir()
    again = autotune.adaptive(build(), cache=tmp_path)
    assert next(iter(again))[0][0] == autotune.load(entry).num_workers


def test_it_tunes_again_when_the_job_shifts():
    class Shifting(Telling):
        slowdown = multiprocessing.Value("d", 0.0)

        def __getitem__(self, index):
            time.sleep(self.slowdown.value)
            return super().__getitem__(index)

    loader = DataLoader(Shifting(5000, 0.001), 1, num_workers=1)
    batches = iter(autotune.adaptive(loader, _policy=SearchPolicy(drift_seconds=0.2)))
    while not batches._tuner.settled:
        next(batches)
        time.sleep(0.02)
    Shifting.slowdown.value = 0.1
    assert any(time.sleep(0.02) or batch[0] >= 3 for batch in itertools.islice(batches, 300))


@pytest.mark.parametrize("kind", ["file", "generator", "failing", "cheap"])
def test_it_adds_no_workers_where_they_would_harm(kind, tmp_path):
    dataset = {
        "file": lambda: SharedFile(tmp_path / "data"),
        "generator": OwnGenerator,
        "failing": lambda: FailsInWorkers(lambda: os._exit(1)),
        "cheap": lambda: data.TensorDataset(torch.rand(200, 2), torch.arange(200)),
    }[kind]()
    batches = iter(autotune.adaptive(DataLoader(dataset, 8)))
    assert torch.cat([next(batches)[1] for _ in range(20)]).tolist() == list(range(160))
    assert not hasattr(batches, "_workers")


def test_a_file_opened_between_epochs_is_noticed(tmp_path):
    class Lazy(Slow):
        file = None

        def __getitem__(self, index):
            self.file = self.file or (tmp_path / "data").open("rb", buffering=0)
            return SharedFile.__getitem__(self, index)

    (tmp_path / "data").write_bytes(bytes(range(200)))
    loader = autotune.adaptive(DataLoader(Lazy(200), 8))
    other = os.fdopen(os.open(__file__, os.O_RDONLY))
    for _ in range(2):
        assert torch.cat([batch[1] for batch in loader]).tolist() == list(range(200))
        other.close()  # the data gets its descriptor
        loader.dataset[0]


@pytest.mark.parametrize("fault", ["worker", "ours"])
def test_a_fault_falls_back_and_loses_no_batch(fault, monkeypatch, capsys):
    class Dying(Slow):
        def __getitem__(self, index):
            if fault == "worker" and index == 700 and get_worker_info():
                os._exit(1)
            return super().__getitem__(index)

    if fault == "ours":
        monkeypatch.setattr(LiveTuner, "learn", lambda *_: 1 / 0)
    batches = run_epochs(autotune.adaptive(DataLoader(Dying(800), 8)), step=0.01)
    assert torch.cat([batch[1] for batch in batches]).tolist() == list(range(800))
    assert "going back to your loader" in capsys.readouterr().err


def test_the_users_own_errors_arrive_in_their_place():
    def sampler():
        yield from range(80)
        raise LookupError

    class Corrupt(Slow):
        def __getitem__(self, index):
            return 1 / (index != 60) and super().__getitem__(index)

    batches = iter(autotune.adaptive(DataLoader(Corrupt(), 8, sampler=sampler())))
    assert len(list(itertools.islice(batches, 7))) == 7
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [next(batches)[1][0] for _ in range(2)] == [64, 72]
    with pytest.raises(LookupError):
        next(batches)


def test_a_stream_with_persistent_workers_is_measured_and_left_alone(capsys):
    loader = DataLoader(Stream(), 8, num_workers=1, persistent_workers=True)
    assert len(run_epochs(autotune.adaptive(loader), 2)) == 30
    assert "not-adapted" in capsys.readouterr().err


def test_it_can_be_pickled_and_rebuilt():
    loader = autotune.adaptive(slow_loader(shuffle=False))
    for twin in (pickle.loads(pickle.dumps(loader)), type(loader)(loader.dataset, 8)):
        batches = iter(twin)
        assert next(batches)[1].tolist() == list(range(8))
        assert any(hasattr(batches, "_workers") for _ in batches)


def test_loaders_share_one_memory_limit():
    class Large(Telling):
        def __getitem__(self, index):
            # So that workers start before the first batch.
            self.handle = vars(self).get("handle") or os.open(__file__, os.O_RDONLY)
            return *super().__getitem__(index), torch.zeros(2**19)

    loaders = [
        autotune.adaptive(DataLoader(Large(80, 0.05), 4), memory_limit="200MiB") for _ in "ab"
    ]
    running = [iter(loader) for loader in loaders]
    first, second = (next(batches)[0][0] for batches in running)
    assert first > second


def test_a_change_to_the_dataset_in_mid_epoch_is_seen_at_once():
    class Scaled(Slow):
        scale = 0

        def __getitem__(self, index):
            return self.scale, super().__getitem__(index)[1]

    loader, seen = autotune.adaptive(DataLoader(Scaled(160), 8)), []
    for scales, _ in loader:
        seen.append(scales[0].item())
        loader.dataset.scale = len(seen) // 5
    assert seen == [number // 5 for number in range(20)]


def test_fixed_worker_seeds_do_not_start_over_at_a_switch():
    class Noise(Slow):
        def __getitem__(self, index):
            return torch.rand(1).item()

    tuner = Scripted(None, None)
    loader = DataLoader(Noise(40), None, num_workers=1, worker_init_fn=torch.manual_seed)
    batches = dispatch.iterate(loader, tuner, iter, False)
    first = list(itertools.islice(batches, 10))
    tuner.wanted = tuner.given.change(num_workers=2)
    batches._switch()
    assert len({*first, *batches}) == 40


def test_a_file_that_every_fork_closes_holds_no_workers_back():
    figure = Figure()
    figure.text(0, 0, "matplotlib now has a font open")
    figure.savefig(io.BytesIO(), format="svg")
    loader = adaptive(slow_loader())
    assert len(list(itertools.islice(loader, 40))) == 40
    assert autotune.metrics(loader)["loader/workers"] > 0
