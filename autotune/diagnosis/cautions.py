"""Findings about what went wrong, what could, and how far the figures can be trusted."""

from collections.abc import Iterator, Mapping, Sequence

from autotune.schema.records import WHOLE_MACHINE, Finding, OverLimit, Run
from autotune.schema.units import MIB, format_bytes, plural
from autotune.schema.wording import describe_settings

UNCERTAIN = 0.05  # relative standard error
STOLEN = 0.05  # of the cores' time; that much can slow a job with many workers by a tenth
UNEVEN = 1.5  # largest batch over the mean one
_LIMIT_CODES = {
    "memory": "memory-limit",
    "shared-memory": "shared-memory",
    "open-files": "open-files",
}


def about_data(
    run: Run, data: Sequence[Finding], warmed: bool, stateful: bool
) -> Iterator[Finding]:
    for finding in data:
        if finding.code == "dataset-cache" and _passed_over_workers(run):
            more = "So none were added. If it holds only a part, leave 0 out of num_workers' range."
            yield Finding("dataset-cache", f"{finding.message} {more}")
        elif finding.code != "cold-cache":
            yield finding
        elif warmed:
            more = "Too few samples were unread, so all quoted trials read cached ones"
            yield Finding("cold-cache", f"{finding.message} {more}: a first epoch will be slower.")
        else:
            more = "Each trial read samples that no other had, as a first epoch does"
            more = "Trials of a stream all read its start" if run.workload.stream else more
            yield Finding("cold-cache", f"{finding.message} {more}; other epochs may differ.")
    if shards := run.workload.shards:
        yield Finding(
            "too-few-shards",
            f"The stream gave data to only {plural(shards, 'worker')}; more sat idle. Split it into"
            " more shards to load it faster.",
        )
    if stateful:
        yield Finding(
            "stateful-loader",
            "This loader's checkpoints depend on the worker count. One that was saved with"
            f" {plural(run.given.num_workers, 'worker')} resumes only with that many: tune before"
            " the run starts, and keep the config for its restarts.",
        )


def _passed_over_workers(run: Run) -> bool:
    best = run.recommended
    faster = [q for q in run.others if q.samples_per_second > best.samples_per_second]
    return not best.settings.num_workers and any(q.settings.num_workers for q in faster)


def about_persistence(run: Run, used: Sequence[str]) -> Iterator[Finding]:
    if run.recommended.settings.persistent_workers and not run.given.persistent_workers:
        which = ", ".join(used[:8]) + (", and more" if len(used) > 8 else "")
        yield Finding(
            "stale-workers",
            "Persistent workers keep the copy of the dataset that they start with. They would miss"
            f" any later change to {which or 'it'}. If your loop makes one, keep"
            " persistent_workers=False.",
        )


def about_state(unrestored: Sequence[str]) -> Iterator[Finding]:
    if unrestored:
        yield Finding(
            "unrestored-state",
            f"The trials' steps changed {', '.join(unrestored[:5])}, which is not restored. Reset"
            " it before you train, or give its owner state_dict and load_state_dict.",
        )


def about_failures(run: Run) -> Iterator[Finding]:
    failed = [(t.settings, t.failure) for t in run.trials if t.failure]
    for state in ("error", "step-error", "crashed", "timeout", "unpicklable", "out-of-memory"):
        alike = [(settings, failure) for settings, failure in failed if failure.state == state]
        if not alike:
            continue
        settings, failure = min(alike, key=lambda f: (f[0].batch_size or 0, f[0].num_workers))
        more = f", and {len(alike) - 1} more like it" if len(alike) > 1 else ""
        seen = (
            f"A trial failed ({describe_settings(settings)}){more}: {failure.reason.rstrip('.')}."
        )
        if state == "out-of-memory":
            yield Finding(state, f"{seen} The recommended batch size stays below that.")
        elif state == "unpicklable":
            fix = (
                "Workers need it pickled: define it at the top level of a module, then tune again."
            )
            yield Finding(state, f"{seen} {fix}")
        else:
            cause = " A lock held as the workers start is a common cause of a deadlock."
            cause = cause if state == "timeout" else ""
            yield Finding("trial-failed", f"{seen}{cause}\n{failure.traceback}".strip())


def about_limits(run: Run, over_limits: Sequence[OverLimit]) -> Iterator[Finding]:
    limits = run.limits
    bounds = {
        "memory": f"The limit is {format_bytes(limits.memory)} ({limits.memory_source}). Raise it,"
        " or keep samples small (uint8) until they reach the device.",
        "shared-memory": f"/dev/shm has {format_bytes(limits.shared_memory or 0)} free. Enlarge it:"
        " docker run --shm-size=8g, or a memory-backed volume in Kubernetes.",
        "open-files": f"{limits.open_files} more files may be opened. Raise `ulimit -n`, or collate"
        " each batch into fewer tensors.",
    }
    for state, code in _LIMIT_CODES.items():
        failed = next((t for t in run.trials if t.state == state), None)
        one = next((b for b in over_limits if b.limit == state), None)
        if failed and failed.failure:
            seen = (
                f"A trial failed ({describe_settings(failed.settings)}): {failed.failure.reason}."
            )
        elif one:
            whose = "Your settings" if one.settings == run.given else "These settings"
            needs = (
                plural(one.needs, "open file") if state == "open-files" else format_bytes(one.needs)
            )
            gain = f" They might be {one.gain:.0%} faster." if one.gain > 0.05 else ""
            seen = f"{whose} ({describe_settings(one.settings)}) would need about {needs}.{gain}"
        else:
            continue
        yield Finding(code, f"{seen} {bounds[state]}")


def about_growth(run: Run) -> Iterator[Finding]:
    growth = run.workload.growth
    kept = growth.kept_per_sample * (run.workload.samples or 0)
    if growth.copied:
        yield Finding(
            "memory-growth",
            f"The dataset holds {format_bytes(growth.copied)} of Python objects, which each worker"
            " copies as it reads them. The memory forecast includes that. Keep them in a NumPy"
            " array or an Arrow table to avoid it.",
        )
    elif kept > 64 * MIB:
        yield Finding(
            "memory-growth",
            f"Reading keeps about {growth.kept_per_sample:,.0f} bytes for each sample, which is"
            f" {format_bytes(kept)} over an epoch. The memory forecast includes that. Bound the"
            " dataset's cache, or look for a leak.",
        )


def about_batch_size(run: Run) -> Iterator[Finding]:
    size, before = run.recommended.settings.batch_size, run.given.batch_size
    if size != before:
        yield Finding(
            "learning-rate",
            f"The batch size is {size}, not {before}. If you train, the learning rate and its"
            " schedule may need to follow.",
        )
    footprints = [trial.footprint for trial in run.trials if trial.footprint.batch]
    spread = max((f.largest_batch / f.batch for f in footprints), default=1.0)
    if spread > UNEVEN and "batch_size" in run.tuned:
        yield Finding(
            "uneven-batches",
            f"The largest batch was {spread:.1f} times the mean. The batch size leaves room for"
            " that, but a larger one may come that does not fit. Cap the length of samples to be"
            " sure.",
        )


def about_other_load(run: Run) -> Iterator[Finding]:
    timings = [trial.timing for trial in run.trials if trial.timing]
    stolen = [t.stolen_share for t in timings if t.stolen_share > STOLEN]
    crowded = [t.other_cores for t in timings if t.other_cores > max(0.4, 0.2 * run.limits.cores)]
    causes = [
        f"{cause.format(max(seen))} in {len(seen)} of {plural(len(timings), 'trial')}"
        for cause, seen in (
            ("other programs used up to {:.1f} cores", crowded),
            ("its host withheld up to {:.0%} of the CPU time (steal)", stolen),
        )
        if seen and len(seen) >= min(2, len(timings))
    ]
    if causes:
        yield Finding(
            "busy-machine",
            f"The machine was busy: {', and '.join(causes)}. Tune again when it is quiet,"
            " unless your job will meet the same load.",
        )


def about_certainty(run: Run) -> Iterator[Finding]:
    best = run.recommended
    if not best.confirmed:
        remedy = "Raise time_budget"
        doubt = "bore the recommendation out, so its speed may be flattering"
        if run.step == "live":
            remedy = "Let the program run for longer, or use `autotune run --tune-only`,"
            doubt = "of your own settings could confirm the gain"
            found = run.workload.shortcuts
            if found and found.is_filling and best.settings.caches:
                remedy = "Let the program run past the epoch that fills the cache,"
        if best.settings == run.given:
            doubt = "could show whether other settings are faster"
        yield Finding(
            "uncertain", f"Tuning ended before repeated runs {doubt}. {remedy} to be sure."
        )
    elif best.error > UNCERTAIN:
        yield Finding(
            "uncertain",
            f"The speed is known only to about {2 * best.error:.0%}, from"
            f" {plural(best.runs, 'run')}: batches were few, or their times varied. Tune"
            " again on a quiet machine.",
        )


def about_scope(run: Run, fixed: Mapping[str, str], no_pinning: str | None) -> Iterator[Finding]:
    limits = run.limits
    if limits.cores_source != WHOLE_MACHINE:
        each = " for each rank" if limits.ranks > 1 else ""
        message = f"The job has {plural(limits.cores, 'core')}{each}, set by {limits.cores_source}."
        yield Finding("limited-cores", message)
    for why in dict.fromkeys(fixed.values()):
        knobs = ", ".join(knob for knob in fixed if fixed[knob] == why)
        yield Finding("not-tunable", f"{knobs} is not tunable here: {why}.")
    if no_pinning:
        yield Finding("no-pinning", f"pin_memory is off: {no_pinning}.")
