"""From ranked trials to the `Run` that is saved and reported, for `tune` and `adaptive` alike."""

import logging
from dataclasses import replace

from autotune.diagnosis import verdict
from autotune.diagnosis.account import account
from autotune.diagnosis.findings import Evidence, diagnose
from autotune.model.statistics import compare
from autotune.schema.records import Run
from autotune.schema.wording import describe_settings
from autotune.search.decision import Ranking

log = logging.getLogger(__name__)


def conclude(run: Run, ranking: Ranking, evidence: Evidence) -> Run:
    """Adds the verdict, the breakdown, the curve and the findings to a decided run."""
    predictor, chosen = ranking.predictor, run.recommended.settings
    log.debug("recommending %s", describe_settings(chosen))
    timing = predictor.timings[chosen][-1]
    parts = account(predictor.timings[chosen], evidence.reads.parts, evidence.copy_seconds)
    run = replace(run, breakdown=tuple(p for p in parts if p.kind != "step" or run.step != "none"))
    if run.yours and chosen != run.given and run.recommended.confirmed:
        shown = compare(chosen, run.given, predictor.trials, ranking.policy.student_t)
        enough = shown and shown.rounds >= ranking.policy.min_rounds
        run = replace(
            run, comparison=shown if enough and run.basis["speedup"] == "measured" else None
        )
    if timing.reads or run.step != "live":  # else the loader's own workers could not be watched
        timed = run.yours if run.given in predictor.timings else None
        run = replace(run, verdict=verdict.judge(ranking, run.recommended, timed))
    if not evidence.is_final:  # a training is waiting, and the rest is costly
        return replace(run, findings=diagnose(run, evidence, []))
    run = replace(run, curve=verdict.curve(predictor, chosen) if run.verdict else ())
    return replace(run, findings=diagnose(run, evidence, verdict.over_limits(ranking, chosen)))
