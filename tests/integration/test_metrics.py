"""`autotune.metrics`, of loaders in real loops."""

import json

import pytest
from torch.utils.data import DataLoader, get_worker_info

import autotune
from kit import Rows, Slow, adaptive, slow


def test_they_follow_the_loader_as_it_tunes_itself():
    data = Rows(480, lambda index: slow(getattr(get_worker_info(), "num_workers", 0), 0.005))
    loader = adaptive(DataLoader(data, 4))
    assert autotune.metrics(loader)["loader/workers"] == 0
    assert "loader/waiting" not in autotune.metrics(loader)
    for batch in loader:
        values = autotune.metrics(loader)
        assert values["loader/workers"] == batch[0]
    assert json.loads(json.dumps(values)) == values
    assert {type(value) for value in values.values()} <= {int, float}
    assert values["loader/workers"] > 0 < values["loader/memory_bytes"]
    assert 0 < values["loader/waiting"] <= 1 and values["loader/samples_per_second"] > 0


def test_a_loader_that_keeps_its_settings_is_measured_in_every_epoch():
    loader, speeds = adaptive(DataLoader(Slow(24), 8)), []
    for _ in range(3):
        assert len(list(loader)) == 3
        speeds.append(autotune.metrics(loader)["loader/samples_per_second"])
    assert len(set(speeds)) == 3 and max(speeds) < 1 / 0.005


@pytest.mark.parametrize("other", [DataLoader(range(4)), None, 3, "loader"])
def test_anything_else_is_refused(other):
    with pytest.raises(autotune.TuneError, match=r"autotune\.adaptive"):
        autotune.metrics(other)
