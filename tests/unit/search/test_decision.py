"""The one rule, on seeded noise with a drift and slow spells."""

import math
import random

import pytest

from autotune.model.predictor import Predictor
from autotune.schema.records import Limits, Settings, Timing, Trial, Workload
from autotune.search.decision import Ranking
from autotune.search.policy import SearchPolicy

POLICY = SearchPolicy()
GIVEN = Settings(8, 2, 2)
MORE, FEWER = GIVEN.change(num_workers=4), GIVEN.change(num_workers=1)
LARGER = GIVEN.change(batch_size=16)


def trial(settings, speed, stage="confirm", error=0.005):
    period = settings.size / speed
    timing = Timing(speed, error, settings.size, 100, period, 0.0, period, reads=((0.0, 1e-4),))
    return Trial(settings, stage, 1.0, "real", timing)


class Unmodelled(Predictor):
    def _model(self, wanted):  # the rule reads measurements alone
        self._modelled.update(dict.fromkeys(wanted, 100.0))


def ranking(trials):
    candidates = [GIVEN, MORE, FEWER, LARGER]
    return Ranking(Unmodelled(trials, candidates, GIVEN, Workload(), Limits(8, 2**34)), POLICY)


def contest(challenger, gain, noise, seed):
    """Rounds as the search runs them, until the contest is decided."""
    draw, trials = random.Random(seed), []
    drift, in_spell = draw.gauss(0, 0.01), False
    for number in range(POLICY.max_rounds):
        for settings in [challenger, GIVEN][:: (-1) ** number]:
            in_spell = draw.random() < (0.6 if in_spell else 0.08)
            pace = math.exp(drift * len(trials) + draw.gauss(0, noise)) / (1.5 if in_spell else 1)
            trials.append(trial(settings, 100 * pace * (gain if settings == challenger else 1)))
        if (result := ranking(trials).contest(challenger, GIVEN)).outcome != "open":
            return result
    raise AssertionError("the contest never ended")


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
@pytest.mark.parametrize("gain", [1.0, 1.15, 3.0])
def test_the_interval_covers_the_truth(gain, noise):
    shown = [contest(MORE, gain, noise, seed).comparison for seed in range(200)]
    assert sum(c.low <= gain <= c.high for c in shown) >= 0.92 * 200


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
def test_equal_settings_are_rarely_called_different(noise):
    results = [contest(MORE, 1.0, noise, seed) for seed in range(1000, 1300)]
    assert sum(not r.comparison.low <= 1 <= r.comparison.high for r in results) <= 0.05 * 300
    assert all(r.comparison.low > 1 for r in results if r.outcome == "won")


def test_a_real_gain_is_found():
    assert sum(contest(MORE, 1.5, 0.05, seed).outcome == "won" for seed in range(100)) >= 95


def rounds(count, speeds):
    return [trial(settings, speed) for _ in range(count) for settings, speed in speeds.items()]


@pytest.mark.parametrize(
    ("trials", "winner", "confirmed"),
    [
        (rounds(3, {GIVEN: 100, MORE: 102}), GIVEN, True),
        (rounds(3, {GIVEN: 100, MORE: 110}), MORE, True),
        (rounds(3, {GIVEN: 100, FEWER: 99}), FEWER, True),
        (rounds(3, {GIVEN: 100, FEWER: 90}), GIVEN, True),
        (rounds(1, {GIVEN: 100, MORE: 130}), GIVEN, True),
        (rounds(1, {GIVEN: 100, MORE: 300}), MORE, False),
        (rounds(2, {GIVEN: 100, LARGER: 300}), GIVEN, True),
        (rounds(3, {GIVEN: 100, LARGER: 300}), LARGER, True),
        (rounds(3, {GIVEN: 100, MORE: 200}) + rounds(1, {LARGER: 250}), MORE, True),
    ],
    ids=[
        *(
            "a tie",
            "a gain",
            "no loss for less",
            "a loss",
            "unconfirmed",
            "unconfirmed but obvious",
        ),
        *("an unconfirmed batch size", "a confirmed one", "a gain that the workers alone may give"),
    ],
)
def test_the_users_settings_stay_unless_rounds_show_better(trials, winner, confirmed):
    best = ranking(trials).standings()[0]
    assert (best.settings, best.confirmed) == (winner, confirmed)
