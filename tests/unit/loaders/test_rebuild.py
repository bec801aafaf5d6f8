"""A loader with other settings."""

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import LoaderConfig
from kit import slow_loader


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
