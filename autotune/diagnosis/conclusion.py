"""From ranked trials to the `Run` that is saved and reported, for `tune` and `adaptive` alike."""

import logging
import math
from dataclasses import replace

from autotune.diagnosis import verdict
from autotune.diagnosis.account import account
from autotune.diagnosis.findings import Evidence, diagnose
from autotune.diagnosis.shortcuts import on_shortcuts
from autotune.model.statistics import compare
from autotune.schema.records import Finding, Run, Settings
from autotune.schema.wording import describe_settings
from autotune.search.decision import Ranking

log = logging.getLogger(__name__)


HOLDING_BACK = ("fork-unsafe", "changed-in-loop", "repeated-augmentation", "changed-samples")
HOLDING_BACK += ("unchecked-state", "writes-files")  # type: ignore[assignment]
MORE_WORKERS = (1, 2, 4, 8, 16)  # for each core, up to 64 in all


def _with_gain_forgone(
    findings: tuple[Finding, ...], ranking: Ranking, chosen: Settings
) -> tuple[Finding, ...]:
    """Adds to the first finding that held workers back what they might have gained."""
    predictor, cores = ranking.predictor, ranking.predictor.limits.cores
    first = next((finding for finding in findings if finding.code in HOLDING_BACK), None)
    counts = {min(64, math.ceil(cores * each)) for each in MORE_WORKERS}
    options = [chosen.change(num_workers=count) for count in counts if count > chosen.num_workers]
    if not first or not options or any(s.num_workers >= max(counts) for s in predictor.candidates):
        return findings
    own, *others = predictor.modelled([chosen, *options])
    gain = max(others) / own
    forgone = f"might be up to {gain:.1f}x as fast" if gain > 1.1 else "would gain little"
    message = f"{first.message} With more workers the job {forgone} (estimated)."
    return tuple(Finding(one.code, message) if one is first else one for one in findings)


def conclude(run: Run, ranking: Ranking, evidence: Evidence) -> Run:
    """Adds the verdict, the breakdown, the curve and the findings to a decided run."""
    predictor, chosen = ranking.predictor, run.recommended.settings
    log.debug("recommending %s", describe_settings(chosen))
    timing = predictor.timings[chosen][-1]
    # The profile is of stock reads, and does not divide these.
    ran = chosen.change(**dict.fromkeys(run.also_on, True))
    is_profiled = not (ran.caches or ran.batched_reads or ran.fast_transforms)
    profile = evidence.reads.parts if is_profiled else ()
    is_watched = timing.reads or run.step != "live"  # else nobody has timed the loader's workers
    parts = account(predictor.timings[chosen], profile, evidence.copy_seconds) if is_watched else []
    run = replace(run, breakdown=tuple(p for p in parts if p.kind != "step" or run.step != "none"))
    if run.yours and chosen != run.given and run.recommended.confirmed:
        shown = compare(chosen, run.given, predictor.trials, ranking.policy.student_t)
        enough = shown and shown.rounds >= ranking.policy.min_rounds
        if enough and run.basis["speedup"] == "measured":
            run = replace(run, comparison=shown)
    if is_watched:
        timed = run.yours if run.given in predictor.timings else None
        judged = verdict.judge(ranking, run.recommended, timed, evidence.reads.extra_threads)
        run = replace(run, verdict=judged)
    evidence = replace(evidence, data=_with_gain_forgone(evidence.data, ranking, chosen))
    if not evidence.is_final:  # a training is waiting, and the rest is costly
        return replace(run, findings=diagnose(run, evidence, []))
    run = replace(run, curve=verdict.curve(predictor, chosen) if run.verdict else ())
    findings = diagnose(run, evidence, verdict.over_limits(ranking, chosen))
    return replace(run, findings=(*findings, *on_shortcuts(run, predictor, evidence.is_launched)))
