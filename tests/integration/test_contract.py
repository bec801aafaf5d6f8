"""What `tune` promises, wherever the step runs."""

import contextlib
import copy
import gc
import itertools
import os
import random
import sqlite3
import weakref

import numpy as np
import optuna
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import autotune
from autotune.process import openmp
from kit import FEW, ROOT, Slow, Training, codes, message, slow_loader, tune, wait


@pytest.fixture(params=["child", "here"])
def where(request):
    return {"run_step": request.param}


def random_states(loader):
    generators = (torch.default_generator, loader.generator)
    states = [generator.get_state().tolist() for generator in generators]
    return random.getstate(), np.random.get_state()[1].tolist(), states


def test_recommends_workers_and_keeps_the_rest(where, tmp_path):
    def collate(samples):
        return torch.stack([sample[0] for sample in samples])

    sampler = WeightedRandomSampler(torch.ones(2000), 1001)
    loader = DataLoader(Slow(), 8, sampler=sampler, collate_fn=collate, drop_last=True)
    before = dict(vars(loader))
    result = tune(loader, **where)

    assert vars(loader) == before
    assert (result.config.num_workers, result.config.batch_size) == (2, None)
    assert result.speedup > 1 and result.host_memory_bytes > 0
    assert {trial.stage for trial in result.trials} >= {"probe", "confirm"}
    assert any(t.stage == "confirm" and t.settings.num_workers == 0 for t in result.trials)
    result.config.save(tmp_path / "loader.json")
    for tuned in (result.loader, autotune.load(tmp_path / "loader.json").apply(loader)):
        assert (tuned.sampler, tuned.collate_fn, tuned.dataset) == (
            sampler,
            collate,
            loader.dataset,
        )
        assert (tuned.num_workers, len(tuned), next(iter(tuned)).shape) == (2, 125, (8, 4))


def test_training_after_tuning_is_bit_identical(where):
    def losses(tuned):
        training = Training()
        training.model.eval()
        loader = slow_loader(generator=torch.Generator().manual_seed(3))
        before = random_states(loader)
        if tuned:
            tune(loader, training.step, **where)
            assert random_states(loader) == before
            assert not training.model.training and not training.optimizer.state
        return [training.step(batch).item() for batch in itertools.islice(loader, 8)]

    assert losses(tuned=True) == losses(tuned=False)


def test_a_failing_step_is_named_and_undone(where):
    training = Training()
    training.step(next(iter(slow_loader())))
    before = copy.deepcopy((training.model.state_dict(), training.optimizer.state_dict()["state"]))

    def broken_step(batch):
        training.step(batch)
        raise KeyError("label")

    with pytest.raises(
        autotune.TuneError, match=r"(?s)step failed: KeyError.*in broken_step"
    ) as caught:
        tune(slow_loader(), broken_step, **where)
    assert str(ROOT / "autotune") not in str(caught.value)
    after = (training.model.state_dict(), training.optimizer.state_dict()["state"])
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_the_caller_reads_no_sample_and_keeps_its_live_workers(where):
    class Guarded(Slow):
        caller = os.getpid()

        def __getitem__(self, index):
            assert os.getpid() != self.caller
            return super().__getitem__(index)

    loader = DataLoader(Guarded(400), 8, num_workers=2, persistent_workers=True)
    next(iter(loader))
    workers = [worker.pid for worker in loader._iterator._workers]
    result = tune(loader, **where)
    assert all(trial.state == "ok" for trial in result.trials)
    assert sum(len(batch[1]) for batch in loader) == 400
    assert [worker.pid for worker in loader._iterator._workers] == workers
    assert result.loader._iterator is None


def test_preserve_restores_objects_and_enters_contexts():
    class Count:
        steps = 0

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    count, events = Count(), []

    @contextlib.contextmanager
    def muted():
        events.append("in")
        yield
        events.append("out")

    def step(batch):
        count.steps += 1

    tune(slow_loader(), step, run_step="here", preserve=[count, muted()])
    assert (count.steps, events) == (0, ["in", "out"])


def test_a_forked_step_after_a_parallel_operation_keeps_its_modes_and_shared_weights():
    torch.ones(2**20).sin().sum()
    model = torch.nn.Linear(2, 2).share_memory()
    before = model.weight.clone()

    def step(batch):
        assert not torch.is_grad_enabled()
        model.weight += torch.ones(2**20).sin().sum()

    with torch.no_grad():
        assert tune(slow_loader(), step, run_step="child").samples_per_second > 0
    assert torch.equal(model.weight, before)


def test_a_dataset_gets_a_batch_size_that_leaves_enough_steps():
    result = tune(Slow(400, 0.001), None, step_time="5ms", loader_kwargs={"drop_last": True})
    assert 400 // result.config.batch_size >= 12
    assert result.loader.drop_last and type(result.loader.sampler).__name__ == "RandomSampler"
    assert "step_time" in str(result)


def test_a_factory_gets_only_the_knobs_that_it_takes():
    def make_loader(num_workers):
        return slow_loader(num_workers=num_workers)

    result = tune(make_loader, None, space={"num_workers": [0, 2]})
    assert result.config.kwargs() == {"num_workers": 2}
    assert result.loader.num_workers == 2
    assert "not-tunable" in codes(result) and "loading alone" in " ".join(str(result).split())


def test_another_optuna_sampler_can_lead():
    sampler = optuna.samplers.RandomSampler(seed=0)
    assert tune(slow_loader(), optuna_sampler=sampler).config.num_workers == 2


def test_pinned_knobs_are_all_applied():
    space = {**FEW, "num_workers": 1, "batch_size": 4, "in_order": False, "threads": 1}
    result = tune(slow_loader(), space=space)
    assert (result.loader.batch_size, result.loader.in_order) == (4, False)
    assert torch.get_num_threads() == 1 and "learning-rate" in codes(result)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": 3}, "Expected a DataLoader"),
        ({"source": {"train": slow_loader()}}, "one at a time"),
        ({"source": dict}, "not a function"),
        ({"source": Slow(), "loader_kwargs": "x"}, "takes a dict"),
        ({"source": lambda path: None}, "factory needs path"),
        ({"step": "step"}, "takes a batch"),
        ({"step": lambda: wait}, "call it first"),
        ({"step_time": 0.1}, "not both"),
        ({"space": {"num_worker": 1}}, "did you mean 'num_workers'"),
        ({"space": {"num_workers": 0, "persistent_workers": True}}, "needs workers"),
        ({"space": "ful"}, "did you mean 'full'"),
        ({"time_budget": -1}, "not a duration"),
        ({"time_budget": 0.01}, "time_budget"),
        ({"memory_limit": "lots"}, "not a size"),
        ({"memory_limit": 8}, "give a unit"),
        ({"space": {"sample_cache_dir": __file__}}, "is a file"),
        ({"static_data": "no"}, "True or False"),
        ({"device": "gpu"}, "not a device"),
        ({"run_step": "chlid"}, "did you mean 'child'"),
        ({"loader_kwargs": {}}, "goes with a Dataset"),
        ({"preserve": [3]}, "preserve takes"),
        ({"ranks_per_node": 0}, "whole number"),
        ({"optuna_sampler": "tpe"}, "takes an Optuna sampler"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(autotune.TuneError, match=cause):
        tune(**{"source": slow_loader(), **arguments})


def test_hand_written_state_is_restored_or_named():
    class Average:
        def __init__(self):
            self.shadow = {"weight": torch.zeros(1)}

        def state_dict(self):
            return self.shadow

        def load_state_dict(self, state):
            self.shadow = state

    average, steps = Average(), 0

    def step(batch):
        nonlocal steps
        steps += 1
        average.shadow["weight"] = average.shadow["weight"] + 1

    result = tune(slow_loader(), step, run_step="here")
    assert average.shadow["weight"] == 0 and "changed steps," in message(result, "unrestored-state")


def test_code_that_is_tied_to_its_thread():
    if not openmp.release_pool():
        pytest.skip("this torch's OpenMP needs trials on a new thread")

    class Rows(Slow):
        database = sqlite3.connect(":memory:")

        def __getitem__(self, index):
            return self.database.execute("select ?", [index]).fetchone()

    assert {trial.state for trial in tune(DataLoader(Rows(), 8)).trials} == {"ok"}


def test_the_users_loader_is_freed_at_once_with_the_result(where):
    """Left to the garbage collector, persistent workers take five seconds each to stop."""
    loader = slow_loader()
    reference = weakref.ref(loader)
    gc.disable()
    try:
        tune(loader, space={"num_workers": [0, 1]}, **where)
        del loader
        assert reference() is None
    finally:
        gc.enable()
