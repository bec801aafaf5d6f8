"""What a pilot has found, as a run: for the log, the cache and `autotune run`."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.live.mailbox import Letter, Mailbox, Role
from autotune.loaders.describe import is_shuffled, length_of
from autotune.machine.ranks import is_lead_rank
from autotune.records import Finding, Part, Quote, Run, Settings
from autotune.report.findings import Evidence, diagnose
from autotune.report.wording import describe_settings, printable
from autotune.search import verdict
from autotune.search.advisor import Advisor
from autotune.search.quotes import quote
from autotune.units import format_rate

if TYPE_CHECKING:
    from autotune.live.pilot import Pilot

SUMMED_ERROR = 0.15  # of a speed that is added up from two measurements
WORTH_ADVICE = 0.1  # of the time spent waiting


def say(message: str) -> None:
    print(f"autotune: {printable(message)}", file=sys.stderr, flush=True)


def role_of(loader: Any, grad_enabled: bool) -> Role:
    return Role(grad_enabled, is_shuffled(loader), length_of(loader.dataset) or 0)


def run_of(pilot: Pilot, advisor: Advisor, chosen: Settings, began: float) -> Run:
    assert pilot.found
    found, best = pilot.found, quote(chosen, advisor)
    assert best
    best = replace(best, confirmed=pilot.settled)
    timing = advisor.timings[chosen][-1]
    yours = best if chosen == pilot.given else quote(pilot.given, advisor)
    judged = verdict.judge(advisor, best, yours) if timing.reads else None
    if yours is None and not pilot.given.num_workers and found.inline_seconds:
        period = found.inline_seconds + timing.step
        speed, waiting = timing.samples_per_batch / period, found.inline_seconds / period
        memory = advisor.forecast.host_bytes(pilot.given)
        yours = Quote(pilot.given, speed, SUMMED_ERROR, waiting, memory, runs=1, replayed=True)
    parts = [replace(p, seconds=p.seconds * timing.samples_per_batch) for p in found.survey.parts]
    pinning = ("pin_memory",) if len({s.pin_memory for s in advisor.candidates}) > 1 else ()
    run = Run(
        given=pilot.given,
        tuned=("num_workers", "prefetch_factor", *pinning),
        recommended=best,
        yours=yours,
        limits=advisor.limits,
        workload=pilot.workload,
        fingerprint=pilot.fingerprint,
        seconds=time.monotonic() - began,
        step="live",
        trials=tuple(pilot.trials),
        verdict=judged,
        breakdown=(*parts, Part("step", "step", timing.step)),
        curve=verdict.curve(advisor, chosen) if judged and pilot.settled else (),
    )
    evidence = Evidence(
        data=(*_advice(pilot.held, best), *found.clearance.findings),
        barred=tuple(verdict.barred(advisor, chosen)) if pilot.settled else (),
        extra_threads=found.survey.extra_threads,
        thread_setting=found.survey.thread_setting,
        deterministic=found.survey.deterministic,
        epoch_hook=found.survey.epoch_hook,
    )
    return replace(run, findings=diagnose(run, evidence))


def _advice(held: str | None, best: Quote) -> list[Finding]:
    if not held:
        return []
    remedy = " Find better settings before training, with autotune.tune."
    message = (
        f"This loader keeps its settings: {held}. The loop waits for it {best.waiting:.0%} of the"
        f" time.{remedy if best.waiting > WORTH_ADVICE else ''}"
    )
    return [Finding("not-adapted", message)]


def publish(pilot: Pilot, run: Run) -> None:
    """To `autotune run` if it started this program, else as a line or two on stderr."""
    if not is_lead_rank():
        return
    if mailbox := Mailbox.of_this_program():
        mailbox.post(f"{os.getpid()}-{id(pilot)}", Letter(pilot.role, pilot.settled, run))
    elif pilot.settled:
        best = run.recommended
        speed = f"{format_rate(best.samples_per_second)} samples/s, waiting {best.waiting:.0%}"
        say(f"settled on {describe_settings(best.settings)}: {speed}")
        assert pilot.found
        for finding in (*_advice(pilot.held, best), *pilot.found.clearance.findings):
            say(f"{finding.code}: {finding.message}")
