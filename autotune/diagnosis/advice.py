"""Findings about speed: what was measured, the remedy, and the gain where it can be estimated."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from autotune.measure.read_profile import NOTABLE_THREADS, ReadProfile
from autotune.platform.allocator import WriteCost
from autotune.schema.records import Finding, Part, Run, Settings
from autotune.schema.units import GIB, MIB, format_bytes, format_rate, format_seconds, plural
from search_spaces.knobs import KNOBS

NOTABLE = 0.05
COSTLY_SHARE, COSTLY_SECONDS = 0.3, 5e-4  # of loading a batch, for one stage to be named
PASSING_SHARE = 0.5  # of a batch's time, spent on taking it from a worker
FIRST_BATCH_SHARE = 0.25  # of an epoch
MAPPING_SHARE = 0.15  # of a batch's time


def on_workers(run: Run) -> Iterator[Finding]:
    yours, best = run.yours, run.recommended
    if yours and best.confirmed and best.settings.num_workers < yours.settings.num_workers:
        saved = yours.host_memory_bytes - best.host_memory_bytes
        memory = f", with {format_bytes(saved)} less memory" if saved > MIB else ""
        yield Finding(
            "too-many-workers",
            f"Your {plural(yours.settings.num_workers, 'worker')} gave"
            f" {format_rate(yours.samples_per_second)} samples/s, and {best.settings.num_workers}"
            f" gave {format_rate(best.samples_per_second)}{memory}. Use fewer.",
        )


def on_batch_size(run: Run, is_launched: bool) -> Iterator[Finding]:
    best, own = run.recommended, run.given.batch_size
    size, timing = best.settings.batch_size, run.timing(best.settings)
    if not (own and size and timing):
        return
    at_own = [t for t in run.trials if t.timing and t.settings.batch_size == own]
    if size != own and at_own:
        fastest = max(_speed(run, trial.settings) for trial in at_own)
        yield Finding(
            "small-batch" if size > own else "large-batch",
            f"Batches of {own} reached {format_rate(fastest)} samples/s at best, and batches of"
            f" {size} reached {format_rate(best.samples_per_second)}.",
        )
    if "batch_size" in run.tuned:
        return
    how = 'If training allows it, tune with space={"batch_size": "auto"}.'
    if is_launched:
        how = "If training allows it, search with --tune-only --set batch_size=auto."
    passing = [t.timing.receive for t in at_own if t.timing and t.settings.num_workers]
    light = all(t.footprint.batch < MIB for t in at_own)
    batches = run.workload.epoch_batches(size)
    if passing and light and min(passing) > PASSING_SHARE * timing.period:
        yield Finding(
            "small-batch",
            f"A batch is due every {format_seconds(timing.period)}, and taking one from a worker"
            f" costs {format_seconds(min(passing))}. Larger batches pay that less often. {how}",
        )
    elif batches and timing.reads and best.settings.num_workers:
        first, epoch = min(map(sum, timing.reads)), _epoch_seconds(run)
        if epoch and first > FIRST_BATCH_SHARE * epoch:
            yield Finding(
                "large-batch",
                f"One worker builds a whole batch, so each epoch ({plural(batches, 'batch')})"
                f" waits {format_seconds(first)} of its {format_seconds(epoch)} for the first."
                f" {how}",
            )


def _speed(run: Run, settings: Settings) -> float:
    """As the table gives it, or else over all their trials: never the luckiest one."""
    for pooled in (run.yours, *run.others):
        if pooled and pooled.settings == settings:
            return pooled.samples_per_second
    return fmean(
        t.timing.samples_per_second for t in run.trials if t.timing and t.settings == settings
    )


def _epoch_seconds(run: Run) -> float | None:
    return run.workload.samples and run.workload.samples / run.recommended.samples_per_second


def on_loading_costs(run: Run, deterministic: Sequence[str]) -> Iterator[Finding]:
    if not run.verdict or run.verdict.bound == "step":
        return
    loading = [part for part in run.breakdown if part.kind in ("read", "transform", "collate")]
    total = sum(part.seconds for part in loading)

    def cost(part: Part) -> str:
        assert run.verdict
        gain = total / max(total - part.seconds, total / 20)
        if not run.recommended.settings.num_workers and (
            timing := run.timing(run.recommended.settings)
        ):
            gain = min(gain, timing.period / max(timing.period - part.seconds, timing.period / 20))
        if run.verdict.ceiling:
            gain = min(gain, run.verdict.ceiling / run.recommended.samples_per_second)
        worth = f"; without it the job could be up to {gain:.1f}x as fast" if gain > 1.1 else ""
        return f"takes {part.seconds / total:.0%} of loading{worth}."

    for part in sorted(loading, key=lambda part: -part.seconds)[:2]:
        if part.seconds < max(COSTLY_SHARE * total, COSTLY_SECONDS):
            break
        if part.kind == "transform":
            remedy = "Run it on whole batches on the device, or on smaller inputs."
            if part.name in deterministic:
                remedy = "It drew no random numbers, nor did anything before it: precompute it."
            yield Finding("costly-transform", f"{part.name} {cost(part)} {remedy}")
        elif part.kind == "collate":
            remedy = "Stack whole tensors in place of Python loops, and do per-sample work ahead."
            yield Finding("slow-collate", f"The collate_fn {cost(part)} {remedy}")


def on_start_up(run: Run, epoch_hook: str | None, is_rebuilt: bool) -> Iterator[Finding]:
    settings = run.recommended.settings
    timing, epoch = run.timing(settings), _epoch_seconds(run)
    if not (timing and epoch and settings.num_workers) or settings.keeps_workers:
        return
    # The one start that was timed may have been slower than the rest.
    start = min(timing.startup_seconds, run.recommended.waiting * epoch or epoch)
    if start > 2 * NOTABLE * epoch and "reuse_workers" not in run.also_on:
        remedy = "persistent_workers=True would pay that once, with other random draws."
        if run.step == "live" and run.workload.stream:  # which is then no longer tuned
            remedy += f" Set num_workers={settings.num_workers} along with it."
        if is_rebuilt:
            remedy = "The loader is built anew for each pass, so it cannot keep them."
        elif epoch_hook:
            remedy = f"Persistent workers would miss {epoch_hook}, so make their start cheaper."
        yield Finding(
            "worker-startup",
            f"Starting workers takes up to {format_seconds(start)} of every"
            f" {format_seconds(epoch)} epoch. {remedy}",
        )


def on_closed_knobs(run: Run) -> Iterator[Finding]:
    best = run.recommended
    for trial in run.trials:
        if trial.stage != "what-if" or not trial.timing:
            continue
        gain = trial.timing.samples_per_second / best.samples_per_second - 1
        for knob, row in KNOBS.items():
            value = getattr(trial.settings, knob)
            closed = knob not in run.tuned and value != getattr(best.settings, knob)
            closed &= not row.searched
            if closed and gain > max(NOTABLE, trial.timing.error + best.error):
                yield Finding(
                    "closed-knob",
                    f"{knob}={value} was {gain:.0%} faster in one trial. {row.drawback} To allow"
                    f' it: space={{"{knob}": "auto"}}, or --set {knob}=auto.',
                )


def on_heap(run: Run, write_cost: WriteCost | None) -> Iterator[Finding]:
    settings = run.recommended.settings
    timing = run.timing(settings)
    if not (write_cost and timing):
        return
    size = max(t.footprint.batch for t in run.trials if t.settings == settings)
    reused, fresh = size * write_cost.reused, size * write_cost.fresh
    is_written = timing.wait > reused / 4  # else a batch is a view of the dataset
    if size >= MIB and is_written and fresh - reused > MAPPING_SHARE * timing.period:
        yield Finding(
            "heap-trimming",
            f"A batch of {format_bytes(size)} is built in the training process every"
            f" {format_seconds(timing.period)}, and mapping that much memory anew takes one core"
            f" {format_seconds(fresh - reused)}. Whether glibc reuses it hangs on the heap's"
            " layout, so your job's speed may differ from the trials'. To have it reused, start"
            f" Python with MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_={max(GIB, 16 * size)}.",
        )


def on_threads(reads: ReadProfile) -> Iterator[Finding]:
    if reads.extra_threads > NOTABLE_THREADS:
        setting = reads.thread_setting
        remedy = f"set {setting} before Python starts" if setting else "limit it to one"
        yield Finding(
            "oversubscribed-threads",
            f"Reading a sample kept {1 + reads.extra_threads:.1f} cores busy, as it would in every"
            f" worker. If the dataset starts threads, use fewer. If a library does, {remedy}. Then"
            " tune again.",
        )


def on_copies(run: Run, blocking_seconds: float | None) -> Iterator[Finding]:
    if blocking_seconds is not None:
        yield Finding(
            "blocking-copy",
            f"The step waits while each batch is copied to the device"
            f" ({format_seconds(blocking_seconds)}). Pinned memory lets that overlap only with"
            " .to(device, non_blocking=True).",
        )
