"""Probe, predict, try, confirm."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any, Protocol

from autotune.records import Effort, Limits, Quote, Settings, Stage, Trial, Workload
from autotune.search.advisor import Advisor
from autotune.search.costs import startup_per_worker
from autotune.search.finals import (
    FAR_BEHIND,
    TIE,
    close_rivals,
    decide,
    is_far_behind,
    keeping_the_cache,
    needs_another_run,
)
from autotune.search.grid import Grid
from autotune.search.proposals import WORTH_A_TRIAL, propose, second_look, threads_matter
from autotune.search.quotes import quote
from autotune.search.sampler import Study

QUICK = Effort(min_seconds=0.3, max_seconds=0.9, precision=0.03)
CAREFUL = Effort(min_seconds=0.7, max_seconds=1.3, precision=0.015)
CONFIRM_SHARE = 0.35  # of the time, kept from the search
MAX_TRIALS = 30
MAX_ROUNDS = 7
BATCH_HEADROOM = 1.125
WORTH_MENTIONING = 0.05
WINNERS_LUCK = 0.1  # the lead that a setting needs if there was no time to confirm it


class Runner(Protocol):
    workload: Workload

    @property
    def history(self) -> list[Trial]: ...

    def remaining(self) -> float: ...

    def permits(self, settings: Settings) -> bool: ...

    def verify(self, workers: int) -> bool: ...

    def run(self, settings: Settings, effort: Effort, stage: Stage) -> Trial: ...


class Search:
    def __init__(self, runner: Runner, grid: Grid, limits: Limits, sampler: Any = None) -> None:
        self.runner, self.grid, self.limits, self.given = runner, grid, limits, grid.given
        self._own_sampler = sampler is None
        self._study = Study(grid, lambda: self._next, sampler)
        self._next = grid.given
        self._extra: list[Settings] = []  # off the grid's ladder, from the user's sampler
        self._too_big = math.inf  # batch sizes from here on leave no headroom
        self._snapshot: tuple[Any, Advisor] | None = None

    @property
    def advisor(self) -> Advisor:
        history, workload = self.runner.history, self.runner.workload
        key = (len(history), history[-1:], workload, self._too_big, len(self._extra))
        if self._snapshot is None or self._snapshot[0] != key:
            candidates = [
                settings
                for settings in self.grid.settings(workload.shards) + self._extra
                if self.runner.permits(settings) and (settings.batch_size or 0) < self._too_big
            ]
            self._snapshot = key, Advisor(history, candidates, self.given, workload, self.limits)
        return self._snapshot[1]

    def run(self) -> None:
        reserve = CONFIRM_SHARE * self.runner.remaining()
        self._probe()
        if self._own_sampler:
            self._explore(reserve)
        else:
            self._follow_sampler(reserve)
        for _ in range(3):
            winner = self._confirm()
            # Longer runs may have shown what the short ones missed.
            if self._own_sampler:
                self._explore(reserve / 2, margin=2 * TIE if winner else 0.0)
            tried = self.advisor.tried()
            if not tried or self._is_settled(tried):
                break
        self._ask_what_if()

    def standings(self, verify: bool = True) -> list[Quote]:
        """The recommendation, then the finalists that lost. Empty if nothing can be recommended."""
        while tried := self.advisor.tried():
            best = self.advisor.choose(tried)
            if not verify or self._is_cleared(best):
                break
        else:
            return []
        quotes = [q for settings in tried if (q := self.quote(settings))]
        confirmed = [q for q in quotes if q.confirmed]
        to_beat = max((q.samples_per_second for q in confirmed), default=0.0) * (1 + WINNERS_LUCK)
        rushed = [q for q in quotes if q.settings == best and q.samples_per_second > to_beat]
        winner = decide(confirmed + rushed, self.advisor)
        winner = keeping_the_cache(winner, quotes, self.advisor)
        return [winner, *(q for q in confirmed if q != winner)]

    def quote(self, settings: Settings) -> Quote | None:
        return quote(settings, self.advisor)

    def _is_settled(self, tried: dict[Settings, float]) -> bool:
        """Nothing that is still unconfirmed looks clearly better than what is."""
        confirmed = {t.settings for t in self.runner.history if t.stage == "confirm"} & tried.keys()
        best = self.advisor.choose(tried)
        rivals = [s for s in confirmed if s.batch_size == best.batch_size]
        close = any(tried[s] * (1 + 2 * TIE) > tried[best] for s in rivals)
        return close and self.standings(verify=False)[0].confirmed

    def _try(self, settings: Settings, stage: Stage, effort: Effort | None = None) -> Trial:
        tried = self.advisor.tried()
        hopeless = max(tried.values(), default=0.0) / FAR_BEHIND if stage == "search" else 0.0
        cutoff = max(0.0, self.runner.remaining()) / 4
        effort = replace(effort or QUICK, hopeless_below=hopeless, cutoff_seconds=cutoff)
        return self.runner.run(settings, effort, stage)

    def _affordable(self, settings: Settings, reserve: float = 0.0) -> bool:
        """Whether there is time to get a first cycle of batches through the step."""
        advisor = self.advisor
        needed = 0.1
        if advisor.timings:
            known, (timing, *_) = min(advisor.timings.items(), key=lambda kv: kv[1][0].period)
            read = min(map(sum, timing.reads), default=0.0)
            scale = settings.size / known.size
            needed += 1.5 * scale * (read + timing.step) + timing.startup_seconds
            needed += settings.num_workers * startup_per_worker(advisor.workload, self.limits.cores)
        return self.runner.remaining() - needed > reserve

    def _probe(self) -> None:
        """Without workers first: that shows how large a batch is before any are queued."""
        start = propose(self.advisor)
        if start and start.num_workers:
            alone = start.change(num_workers=0)
            if self.runner.permits(alone) and self.advisor.is_safe(alone):
                self._try(alone, "probe")

    def _explore(self, reserve: float, margin: float = WORTH_A_TRIAL) -> None:
        for _ in range(MAX_TRIALS):
            advisor = self.advisor
            proposal = propose(advisor, margin)
            if tried := advisor.tried():
                proposal = proposal or second_look(advisor, advisor.choose(tried))
            if proposal is None or not self._affordable(proposal, reserve if tried else 0):
                return
            self._next = proposal
            trial = self._try(self._study.ask(), "search" if advisor.timings else "probe")
            self._study.tell(trial.timing.samples_per_second if trial.timing else 0.0)
            if trial.state == "step-error" and not advisor.timings:
                return

    def _follow_sampler(self, reserve: float) -> None:
        if not self.advisor.timings and (start := propose(self.advisor)):
            self._try(start, "probe")
        started, repeats = len(self.runner.history), 0
        while len(self.runner.history) - started < MAX_TRIALS and repeats < MAX_TRIALS:
            settings = self._study.ask()
            if not self._affordable(settings, reserve):
                break
            legal = settings.persistent_workers or self.grid.of("persistent_workers") != (True,)
            if legal and settings not in [*self.advisor.candidates, *self._extra]:
                self._extra.append(settings)
            advisor, repeats = self.advisor, repeats + 1
            fits = settings in advisor.candidates and advisor.is_safe(settings)
            if fits and settings not in advisor.timings:
                self._try(settings, "search")
                repeats = 0
            timings = self.advisor.timings.get(settings)
            if not self._study.tell(timings[-1].samples_per_second if timings else 0.0):
                break

    def _winner(self) -> Settings | None:
        """The best setting tried that also keeps the data the same and leaves headroom."""
        for _ in range(6):
            tried = self.advisor.tried()
            if not tried:
                return None
            best = self.advisor.choose(tried)
            if self._is_cleared(best) and self._has_headroom(best):
                return best
            if self._own_sampler:
                self._explore(0.0)
        return None

    def _is_cleared(self, settings: Settings) -> bool:
        self.runner.verify(settings.num_workers)
        self._snapshot = None
        return settings in self.advisor.tried()

    def _has_headroom(self, settings: Settings) -> bool:
        """Where the step has run out of memory, it must be seen to survive a larger batch."""
        history, size = self.runner.history, settings.batch_size or 0
        full = [t.settings.batch_size or 0 for t in history if t.state == "out-of-memory"]
        if not full or not self.grid.searches("batch_size"):
            return True
        ran = [t for t in history if t.timing]
        heaviest = max(t.footprint.largest_batch / t.settings.size for t in ran)
        survived = max(t.footprint.largest_batch for t in ran)
        if survived >= BATCH_HEADROOM * size * heaviest:
            return True
        own = max(t.footprint.largest_batch for t in ran if t.settings.batch_size == size)
        larger = math.ceil(BATCH_HEADROOM * size * size * heaviest / max(1, own))
        stress = settings.change(batch_size=larger, num_workers=min(1, settings.num_workers))
        if larger < min(full) and self._try(stress, "headroom").timing:
            return True
        if size == min(self.grid.of("batch_size")):
            return True
        self._too_big = size
        return False

    def _contenders(self, winner: Settings) -> list[Settings]:
        """The winner, its closest rival, its twin in pinning, and the user's own settings."""
        rivals = filter(self._is_cleared, close_rivals(self.advisor, winner))
        contenders = [winner, *itertools.islice(rivals, 1)]
        twin, given = winner.change(pin_memory=not winner.pin_memory), self.given
        if self.grid.searches("pin_memory") and self.advisor.is_safe(twin):
            contenders.append(twin)
        if self.advisor.is_safe(given) and self.runner.verify(given.num_workers):
            if given not in self.advisor.timings and self._affordable(given):
                self._try(given, "search")  # in a child first, where it can do no harm
            if given in self.advisor.timings and self.advisor.is_safe(given):
                contenders.append(given)
        return list(dict.fromkeys(contenders))

    def _confirm(self) -> Settings | None:
        """Run the contenders again, in turns."""
        winner = self._winner()
        if winner is None:
            return None
        contenders = self._contenders(winner)
        for _ in range(MAX_ROUNDS):
            for settings in contenders:
                needed = needs_another_run(self.advisor, settings, contenders)
                if needed and self.advisor.is_safe(settings) and self._affordable(settings):
                    effort = QUICK if is_far_behind(self.advisor, settings) else CAREFUL
                    self._try(settings, "confirm", effort)
            contenders = [s for s in contenders if self.advisor.is_safe(s)]
        return winner if winner in contenders else None

    def _ask_what_if(self) -> None:
        """Try the closed knobs that the model expects a gain from, so that the report can say."""
        if not (standings := self.standings(verify=False)):
            return
        best = standings[0].settings
        changes = {
            "persistent_workers": best.change(persistent_workers=True),
            "in_order": best.change(in_order=False) if best.num_workers > 1 else best,
        }
        threads = min(max(1, int(self.limits.cores) - best.num_workers), best.threads or 1)
        if threads_matter(self.advisor, threads):
            changes["threads"] = best.change(threads=threads, num_workers=max(1, best.num_workers))
        for knob, other in changes.items():
            closed = knob not in self.grid.values and getattr(other, knob) != getattr(best, knob)
            if closed and self.runner.permits(other) and self.advisor.is_safe(other):
                speeds = self.advisor.speeds([best, other])
                promising = speeds[other] > (1 + WORTH_MENTIONING) * speeds[best]
                if promising and self._affordable(other, reserve=3.0):
                    self._try(other, "what-if", CAREFUL)
