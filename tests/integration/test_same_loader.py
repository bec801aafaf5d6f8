"""The tuned loader is still the user's."""

import pytest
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
