import re

import pytest

from autotune.diagnosis.slow_ranks import about_ranks
from autotune.schema.records import RankResult, Settings


@pytest.mark.parametrize(
    ("now", "before", "named"),
    [
        ([0.02, 0.05, 0.6], None, [2]),
        ([0.55, 0.6, 0.2, 0.0], None, [1, 0]),
        ([0.0, 0.01], [0.8, 0.1], [0]),
        ([0.5, 0.55], [0.8, 0.82], []),
        ([], None, []),
    ],
)
def test_the_ranks_that_wait_longest_for_data_are_named(now, before, named):
    ranks = [RankResult(r, "a", 2, Settings(), w, before and before[r]) for r, w in enumerate(now)]
    text = "".join(finding.message for finding in about_ranks(ranks))
    assert list(map(int, re.findall(r"rank (\d)", text))) == named
