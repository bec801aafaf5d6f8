"""What a training reports while its rounds have shown little."""

from dataclasses import replace

import pytest

from autotune.live.rounds import Rounds
from autotune.model.costs import costs_for
from autotune.model.predictor import Predictor
from autotune.result import load_run
from autotune.schema.records import Settings, Timing, Trial, Workload
from autotune.search.decision import Ranking
from autotune.search.policy import DEFAULT_POLICY
from kit import FIXTURES

LIVE = load_run(FIXTURES / "release-0.1.0" / "run-live.json")
GIVEN, WORKLOAD = Settings(8, 2, 2), Workload(8000, 1000)


def trial(settings, speed, stage="live"):
    period, reads = 8 / speed, ((8 / speed, 0.0),)
    timing = Timing(speed, 0.01, 8, 40, period, period - 0.001, 0.001, reads=reads)
    return Trial(settings, stage, 1.0, "real", timing)


def ranked(*trials):
    tried = list(dict.fromkeys(one.settings for one in trials))
    return Ranking(Predictor(trials, tried, GIVEN, WORKLOAD, LIVE.limits), DEFAULT_POLICY)


@pytest.mark.parametrize(
    ("change", "speed", "is_recommended"),
    [
        ({"fast_transforms": True}, 130, True),
        ({"fast_transforms": True}, 101, False),
        ({"num_workers": 3}, 130, False),
    ],
)
def test_shortcuts_that_are_in_use_and_ahead_are_recommended(change, speed, is_recommended):
    other, rounds = GIVEN.change(**change), Rounds(DEFAULT_POLICY)
    ranking = ranked(trial(GIVEN, 100, "confirm"), trial(other, speed, "confirm"))
    rounds.decide(ranking, began_with_others=True)
    best = rounds.recommended(ranking)
    assert best.settings == (other if is_recommended else GIVEN)
    assert best.confirmed != is_recommended


@pytest.mark.parametrize(
    ("speed", "rounds", "stay"), [(101, 0, True), (97, 0, True), (90, 0, False), (101, 3, False)]
)
def test_shortcuts_stay_in_use_until_they_are_beaten(speed, rounds, stay):
    cached = GIVEN.change(call_cache=True)
    trials = [trial(cached, speed), trial(GIVEN, 100)]
    trials += [trial(GIVEN, 100, "confirm"), trial(cached, speed, "confirm")] * rounds
    decided = Rounds(DEFAULT_POLICY).decide(ranked(*trials), began_with_others=True)
    assert decided == (cached if stay else GIVEN)


def test_little_is_hoped_of_no_workers_where_workers_have_slots():
    def hoped(settings):
        timed = [trial(settings, 100)]
        return costs_for(settings.change(num_workers=0), timed, WORKLOAD, 2).inline_read

    assert 2 * hoped(GIVEN) < hoped(GIVEN.change(shared_slots=True)) < 0.08


def test_the_estimate_of_many_workers_pays_for_their_forks_in_each_epoch():
    many, limits = GIVEN.change(num_workers=16), replace(LIVE.limits, cores=2)
    workload = Workload(80, 10, worker_start_cpu=0.01, fork_cpu=0.02)
    predictor = Predictor([trial(GIVEN, 8000)], [GIVEN], many, workload, limits)
    assert 80 / predictor.likely_speed(many) == pytest.approx(16 * 0.035, abs=0.05)
    kept = many.change(persistent_workers=True)
    assert [predictor.likely_speed(kept)] == predictor.modelled([kept])


@pytest.mark.parametrize(
    ("batches", "new_cpu", "extra"),
    [(40, 0.12, 32 * 0.04), (40, 9.0, 32 * 0.08), (20, 0.12, 20 * 0.04), (40, 0.01, 0.0)],
)
def test_the_estimate_of_new_workers_pays_for_their_first_batches(batches, new_cpu, extra):
    many, limits = GIVEN.change(num_workers=16), replace(LIVE.limits, cores=2)
    workload = Workload(8 * batches, batches)
    predictor = Predictor([trial(GIVEN, 100)], [GIVEN], many, workload, limits)
    usual, seconds = (8 * batches / predictor.likely_speed(many, cpu) for cpu in (0.0, new_cpu))
    assert seconds == pytest.approx(max(usual, (batches * 0.08 + extra) / 2))
    assert (seconds > usual) == (extra > 0)
