"""From ranked trials to the `Run` that is saved and reported, for `tune` and `adaptive` alike."""

import logging
from dataclasses import replace

from autotune.diagnosis import verdict
from autotune.diagnosis.findings import Evidence, diagnose
from autotune.schema.records import Part, Run, Timing
from autotune.schema.wording import describe_settings
from autotune.search.decision import Ranking

log = logging.getLogger(__name__)


def conclude(run: Run, ranking: Ranking, evidence: Evidence) -> Run:
    """Adds the verdict, the breakdown, the curve and the findings to a decided run."""
    predictor, chosen = ranking.predictor, run.recommended.settings
    log.debug("recommending %s", describe_settings(chosen))
    timing = predictor.timings[chosen][-1]
    run = replace(run, breakdown=_breakdown(run, timing, evidence))
    if timing.reads or run.step != "live":  # else the loader's own workers could not be watched
        timed = run.yours if run.given in predictor.timings else None
        run = replace(run, verdict=verdict.judge(ranking, run.recommended, timed))
    if run.step == "live" and not run.recommended.confirmed:  # the training is waiting
        return replace(run, findings=diagnose(run, evidence, []))
    run = replace(run, curve=verdict.curve(predictor, chosen) if run.verdict else ())
    return replace(run, findings=diagnose(run, evidence, verdict.over_limits(ranking, chosen)))


def _breakdown(run: Run, timing: Timing, evidence: Evidence) -> tuple[Part, ...]:
    parts = [replace(p, seconds=p.seconds * timing.samples_per_batch) for p in evidence.reads.parts]
    if run.recommended.settings.num_workers and (timing.reads or run.step != "live"):
        parts.append(Part("between processes", "transfer", timing.send_cpu + timing.receive))
    if evidence.copy_seconds:
        parts.append(Part("copy to the device", "copy", evidence.copy_seconds))
    if run.step != "none":
        parts.append(Part("step", "step", max(0.0, timing.step_pace - evidence.copy_seconds)))
    return tuple(parts)
