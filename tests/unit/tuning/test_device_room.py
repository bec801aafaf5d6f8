import pytest

from autotune.tuning.device_room import forecast_peak


@pytest.mark.parametrize(
    ("peaks", "expected"),
    [({}, None), ({64: 5}, None), ({8: 100}, 400), ({4: 10, 8: 100, 16: 120}, 160)],
)
def test_the_peak_of_a_larger_batch_is_forecast_from_smaller_ones(peaks, expected):
    assert forecast_peak(32, peaks) == expected
