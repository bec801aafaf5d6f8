"""Passes on what a live tuner knows: to `autotune run`, to stderr, and to the folder of `cache`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.cache import read_entry, write_entry
from autotune.live import outcome
from autotune.live.announce import Publisher, announce
from autotune.live.run_directory import LoaderReport, RunDirectory
from autotune.schema.records import Limits, Run, Settings

if TYPE_CHECKING:
    from autotune.live.tuner import LiveTuner


class Reporter:
    """It is handed its tuner, which keeps it."""

    def __init__(self, publisher: Publisher, entry: Path | None) -> None:
        self._publisher, self._entry = publisher, entry
        self._announced: tuple[Settings, bool] | None = None  # and whether a cache was filling

    @property
    def report(self) -> LoaderReport | None:
        return self._publisher.report

    def cached_run(self, limits: Limits) -> Run | None:
        return read_entry(self._entry, limits) if self._entry else None

    def cache(self, run: Run) -> None:
        if self._entry:
            write_entry(self._entry, run)

    def withdraw(self) -> None:
        """Nothing must go on recommending what has just been ruled out."""
        self._publisher.withdraw()
        self.announce_anew()
        if self._entry:
            with suppress(OSError):
                self._entry.unlink()

    def announce_anew(self) -> None:
        self._announced = None

    def publish(self, tuner: LiveTuner, run: Run, is_last: bool = False) -> None:
        self._publisher.publish(run, tuner.is_final, tuner.checks, tuner.why_untuned)
        self._write(tuner, is_last)
        before, now = (
            self._announced,
            (tuner.wanted, tuner.shortcuts.is_filling(run.workload.shortcuts)),
        )
        if tuner.settled and now != before:
            self._announced = now
            results = (run.recommended, *run.others)
            in_use = next((r for r in results if r.settings == tuner.wanted), run.recommended)
            urgent = {finding.code for finding in outcome.urgent_findings(tuner, run.recommended)}
            are_said = before and before[0] == tuner.wanted
            announce(in_use, now[1], [f for f in run.findings if f.code in urgent and not are_said])

    def publish_again(self, tuner: LiveTuner, is_last: bool = False) -> None:
        """The same recommendation, with all that is known by now."""
        timed = [trial.settings for trial in tuner.recent_trials if trial.timing]
        if self.report and (best := self.report.run.recommended).settings in timed:
            return self.publish(tuner, outcome.run_by_now(tuner, best), is_last)
        self._write(tuner, is_last)

    def update(self, tuner: LiveTuner, afresh: bool = False, is_last: bool = False) -> None:
        """For `autotune run`, with the time that the loop has taken by now."""
        if afresh and RunDirectory.of_this_program():
            return self.publish_again(tuner, is_last)
        self._write(tuner, is_last)

    def _write(self, tuner: LiveTuner, is_last: bool) -> None:
        if self.report:
            self._publisher.update(outcome.program_of(tuner), tuner.time.waiting, is_last)
