"""From a finished search to a run, or to the reason why nothing can be recommended."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.errors import TuneError
from autotune.fingerprint import take_fingerprint
from autotune.loaders.rebuild import is_stateful
from autotune.machine import allocator
from autotune.records import Part, Quote, Run, Settings
from autotune.report.findings import Evidence, diagnose
from autotune.search import verdict
from autotune.search.search import Search
from autotune.trials.runner import TeamRunner
from autotune.trials.step import Calibration
from autotune.units import format_bytes, format_seconds, plural

if TYPE_CHECKING:
    from autotune.request import Request


class Conclusion:
    def __init__(
        self,
        request: Request,
        runner: TeamRunner,
        search: Search,
        no_pinning: str | None,
        started: float,
    ) -> None:
        self.request, self.runner, self.search = request, runner, search
        self.bench, self.no_pinning, self.started = runner.bench, no_pinning, started
        self._counters = request.state.counters()

    def run(self, interrupted: bool = False) -> Run:
        runner, search, source = self.runner, self.search, self.request.source
        standings = search.standings(verify=not interrupted)
        if not standings:
            raise TuneError(self._why_nothing())
        (best, *others), advisor, given = standings, search.advisor, runner.given
        sound = runner.permits(given) and advisor.is_safe(given)
        yours = search.quote(given) if sound else None
        fingerprint = take_fingerprint(source.loader, search.limits.ranks)
        if fingerprint.batch_size:
            fingerprint = replace(fingerprint, batch_size=best.settings.batch_size)
        run = Run(
            given=given,
            tuned=search.grid.tuned,
            recommended=best,
            yours=yours,
            limits=search.limits,
            workload=runner.workload,
            fingerprint=fingerprint,
            seconds=time.monotonic() - self.started,
            step=self._step_kind(),
            trials=tuple(runner.trials),
            others=tuple(q for q in others if q.settings != given),
            verdict=verdict.judge(advisor, best, yours),
            breakdown=self._breakdown(best),
            curve=verdict.curve(advisor, best.settings),
            card=self.bench.card,
            world_size=runner.team.size,
        )
        return replace(run, findings=diagnose(run, self._evidence(best.settings)))

    def _step_kind(self) -> Any:
        if self.request.step is None:
            return "step_time" if self.request.step_time else "none"
        return "here" if self.bench.stepping.caller else "child"

    def _calibrations(self, size: int | None) -> dict[bool, Calibration]:
        """By whether batches were pinned."""
        found = self.bench.calibrations.items()
        return {pin: c for (s, _, pin), c in found if s == size and isinstance(c, Calibration)}

    def _breakdown(self, best: Quote) -> tuple[Part, ...]:
        timing = self.search.advisor.timings[best.settings][-1]
        per_sample = self.bench.inspector.survey.parts
        parts = [replace(p, seconds=p.seconds * timing.samples_per_batch) for p in per_sample]
        if best.settings.num_workers:
            parts.append(Part("between processes", "transfer", timing.send_cpu + timing.receive))
        calibration = self._calibrations(best.settings.batch_size).get(best.settings.pin_memory)
        copy = calibration.copy_seconds if calibration else 0.0
        if copy:
            parts.append(Part("copy to the device", "copy", copy))
        if self._step_kind() != "none":
            parts.append(Part("step", "step", max(0.0, max(timing.step, timing.device) - copy)))
        return tuple(parts)

    def _evidence(self, chosen: Settings) -> Evidence:
        request, survey, advisor = self.request, self.bench.inspector.survey, self.search.advisor
        pinned = self._calibrations(chosen.batch_size).get(True)
        fixed = {
            knob: why
            for knob, why in request.source.fixed.items()
            if getattr(request.space, knob) != "keep" or "factory" not in why
            if not (knob == "pin_memory" and self.no_pinning)
        }
        heap_matters = not chosen.num_workers and allocator.may_return_memory()
        return Evidence(
            data=tuple(self.runner.clearance.findings),
            barred=tuple(verdict.barred(advisor, chosen)),
            fixed=fixed,
            no_pinning=self.no_pinning if request.space.pin_memory == "auto" else None,
            blocking_copy_seconds=pinned.copy_seconds
            if pinned and pinned.cost.blocking_copies
            else None,
            write_cost=allocator.write_cost() if heap_matters else None,
            extra_threads=survey.extra_threads,
            thread_setting=survey.thread_setting,
            deterministic=survey.deterministic,
            epoch_hook=survey.epoch_hook,
            stateful=is_stateful(request.source.loader),
            unrestored=tuple(
                n for n, v in request.state.counters().items() if v != self._counters.get(n, v)
            ),
            warmed=self.runner.warmed,
        )

    def _why_nothing(self) -> str:
        trials, search = self.runner.trials, self.search
        failed = [(t.settings, t.failure) for t in trials if t.failure and t.state != "out-of-time"]
        ran = [trial.settings for trial in trials if trial.timing]
        if not search.advisor.candidates:
            harms = " ".join(finding.message for finding in self.runner.clearance.findings)
            return f"No setting in the space leaves the data as it is. {harms}"
        if failed:
            settings, failure = min(
                failed, key=lambda f: (f[1].state != "step-error", not f[1].traceback)
            )
            advice = _ADVICE.get(failure.state, "")
            if failure.state == "step-error":
                hint = ' Try run_step="here".' if "fork" in failure.reason.lower() else ""
                return f"The step failed: {failure.reason}{hint}\n{failure.traceback}"
            return (
                f"{'No setting in the space works' if ran else 'Every trial failed'}. With"
                f" {plural(settings.num_workers, 'worker')}: {failure.reason.rstrip('.')}.{advice}"
                f"\n{failure.traceback}"
            ).strip()
        forecast = search.advisor.forecast
        lightest = min(search.advisor.candidates, key=forecast.host_bytes)
        if limit := forecast.exceeded(lightest):
            return (
                f"No setting in the space fits the {limit.replace('-', ' ')} limit: the lightest is"
                f" forecast to take {format_bytes(forecast.host_bytes(lightest))}.{_ADVICE[limit]}"
            )
        budget = format_seconds(self.request.budget)
        return f"No trial finished within the time_budget of {budget}. Raise it."


_ADVICE = {
    "memory": " Raise memory_limit, or allow a smaller batch or fewer workers.",
    "shared-memory": " Enlarge /dev/shm (docker run --shm-size), or allow num_workers=0.",
    "open-files": " Raise `ulimit -n`, or allow num_workers=0.",
    "out-of-memory": ' Use a smaller batch, or let it be searched: space={"batch_size": "auto"}.',
    "timeout": " If it is only slow, raise time_budget.",
}
