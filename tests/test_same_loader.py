"""The tuned loader is still the user's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import autotune
from autotune import LoaderConfig
from kit import Slow, message, slow_loader, tune


def test_a_batch_sampler_is_kept(run_step):
    lists = [list(range(i, i + 4 + i % 7)) for i in range(300)]
    loader = DataLoader(Slow(), batch_sampler=lists)
    result = tune(loader, space={"num_workers": [0, 2], "batch_size": "auto"}, run_step=run_step)
    assert result.loader.batch_sampler is lists and result.config.batch_size is None
    assert "batch_size" in message(result, "not-tunable")
    with pytest.raises(autotune.TuneError, match="batch_sampler"):
        LoaderConfig(batch_size=4).apply(loader)


class Scaled(DataLoader):
    def __init__(self, dataset, factor, **options):
        super().__init__(dataset, collate_fn=lambda samples: len(samples) * factor, **options)


def test_a_subclass_with_an_argument_that_it_does_not_store(run_step):
    tuned = tune(Scaled(Slow(), 10, batch_size=8), run_step=run_step).loader
    assert (type(tuned), tuned.num_workers, next(iter(tuned))) == (Scaled, 2, 80)


def test_a_wrapper_is_rebuilt_around_its_loader():
    class Doubling:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return (batch[1] * 2 for batch in self.loader)

    wrapper = Doubling(slow_loader(shuffle=False))
    tuned = tune(wrapper).loader
    assert (wrapper.loader.num_workers, tuned.loader.num_workers) == (0, 2)
    assert next(iter(tuned)).tolist() == list(range(0, 16, 2))


def test_a_loader_that_keeps_an_iterator_is_refused_with_the_factory_form():
    loader = slow_loader()
    loader.iterator = iter(loader)
    with pytest.raises(autotune.TuneError, match="def make_loader"):
        tune(loader)


def test_persistent_workers_tuned_down_to_none(run_step):
    loader = slow_loader(num_workers=2, prefetch_factor=4, persistent_workers=True, timeout=60)
    result = tune(loader, space={"num_workers": 0}, run_step=run_step)
    for tuned in (result.loader, DataLoader(loader.dataset, 8, **result.config.kwargs())):
        assert tuned.num_workers == 0 and len(next(iter(tuned))[1]) == 8


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.booleans(),
    st.fixed_dictionaries(
        {},
        optional={
            "batch_size": st.integers(1, 9),
            "num_workers": st.integers(0, 3),
            "prefetch_factor": st.integers(1, 4),
            "persistent_workers": st.booleans(),
        },
    ),
)
def test_any_config_gives_a_loader_that_torch_would_build(has_workers, knobs):
    busy = {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": True}
    if knobs.get("num_workers") == 0:
        knobs = {name: knobs[name] for name in knobs.keys() & {"num_workers", "batch_size"}}
    tuned = LoaderConfig(**knobs).apply(slow_loader(**busy if has_workers else {}))
    twin = slow_loader(**{name: getattr(tuned, name) for name in ("batch_size", *busy)})
    assert tuned.batch_size == knobs.get("batch_size", 8) == len(next(iter(tuned.batch_sampler)))
    assert (len(twin), twin.prefetch_factor) == (len(tuned), tuned.prefetch_factor)


def test_a_collate_fn_that_is_a_method_follows_the_new_loader():
    class Own(DataLoader):
        def __init__(self):
            super().__init__(range(64), 8, collate_fn=self.collate)

        def collate(self, samples):
            return self.batch_size

    assert next(iter(LoaderConfig(batch_size=16).apply(Own()))) == 16
