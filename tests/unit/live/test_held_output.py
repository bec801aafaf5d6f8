"""An added worker holds its reads' warnings back, for the training process to show."""

import pickle
import warnings

import pytest

from autotune.live.held_output import holding_output


class Damaged(UserWarning):
    def __init__(self, path, why):
        super().__init__(f"{path} is {why}")


@pytest.mark.parametrize("warning", [RuntimeWarning("a is short"), Damaged("a", "short")])
def test_a_warning_comes_out_later(warning):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        with holding_output() as held:
            warnings.warn(warning, stacklevel=1)
        assert not shown
        pickle.loads(pickle.dumps(held)).let_out()
    assert [str(one.message) for one in shown] == ["a is short"]


def test_a_read_may_catch_its_own():
    with holding_output() as held, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.warn("odd", stacklevel=1)
    assert len(caught) == 1 and not held.warned
