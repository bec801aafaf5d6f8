from types import SimpleNamespace

import pytest

from autotune.live.head_start import HeadStart
from autotune.live.pass_log import PassLog
from autotune.measure.read_log import Read
from autotune.schema.records import Settings
from autotune.search.policy import DEFAULT_POLICY
from search_spaces import SearchSpace


def tuner(workers=4, cores=4, space="fast", seconds=1.0, batches=9, answers_calls=True):
    passes = PassLog()
    passes.begin()
    return SimpleNamespace(
        given=Settings().change(num_workers=workers),
        limits=SimpleNamespace(cores=cores),
        space=SearchSpace.of(space),
        time=SimpleNamespace(loop_seconds=seconds, batches=batches),
        shortcuts=SimpleNamespace(answers_calls=answers_calls),
        policy=DEFAULT_POLICY,
        passes=passes,
    )


def reads(blocked):
    return lambda: [Read(0, 0.0, 1.0, 0.1, blocked, 0.0)]


@pytest.mark.parametrize(
    ("facts", "blocked", "is_due"),
    [
        ({}, 0.0, False),
        ({}, 0.2, True),
        ({"cores": 8}, 0.0, True),
        ({"workers": 0}, 0.0, True),
        ({"space": None}, 0.0, True),
        ({"seconds": 31.0}, 0.0, True),
        ({"answers_calls": False}, 0.0, True),
        ({"answers_calls": False, "batches": 4}, 0.0, False),
    ],
)
def test_checks_wait_only_while_busy_cores_fill_the_call_cache(facts, blocked, is_due):
    assert HeadStart(None, None).are_checks_due(tuner(**facts), reads(blocked)) == is_due


def test_they_begin_once_the_loop_is_timed_after_a_whole_epoch():
    head, own = HeadStart(None, None), tuner()
    for is_whole in (False, True):
        assert head.wants_a_trial(own)
        head.note_trial(own, object())
        assert not head.wants_a_trial(own) and not head.are_checks_due(own)
        if is_whole:
            own.passes.note_whole()
        own.passes.begin()
    head.note_trial(own, object())
    assert head.are_checks_due(own)
