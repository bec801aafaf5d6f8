"""What every form of the report says, as plain strings."""

from dataclasses import dataclass
from statistics import fmean

from autotune.config import config_of
from autotune.model.statistics import ratio_interval
from autotune.report.export import statements
from autotune.report.headline import about_the_comparison, about_the_program, headline
from autotune.schema.records import Finding, PooledResult, RankResult, Run, Timing
from autotune.schema.units import MIB, format_bytes, format_rate, format_seconds, plural
from autotune.schema.wording import printable
from search_spaces.knobs import KNOBS

BOUNDS = {
    "step": "the step",
    "cores": "the cores",
    "storage": "storage latency",
    "transfer": "moving batches between processes",
    "memory": "memory",
}
_NEXT = {
    "step": "Faster loading would gain little.",
    "cores": "More cores, or less work for each sample, would speed it up.",
    "storage": "Faster storage, or fewer and larger reads, would speed it up.",
    "transfer": "Smaller samples, such as uint8 until the device, would speed it up.",
    "memory": "A higher limit would allow faster settings.",
}
_ALIKE = 0.03
_KEEPS_UP = 0.15  # of its time, that the loop waits
_NODES_SHOWN = 8
_ALWAYS_SHOWN = ("batch_size", "num_workers", "prefetch_factor")


@dataclass(frozen=True)
class Summary:
    headline: str
    header: list[str]
    rows: list[list[str]]  # the first cell is the label
    paragraphs: list[str]
    code: list[str]
    findings: list[Finding]
    footer: str


def summarise(run: Run) -> Summary:
    results = _labelled(run)
    knobs = {}
    for name, knob in KNOBS.items():
        values = {getattr(result.settings, name) for _, result in results}
        if knob.changes_reads and name != "read_threads":  # they share the column "fast"
            continue
        if name in _ALWAYS_SHOWN or len(values) > 1 or (knob.searched and True in values):
            knobs[name] = knob.column
    if run.also_on or any(result.settings.is_fast for _, result in results):
        knobs["is_fast"] = "fast"
    rows = [
        [label, *(_knob_cell(run, result, knob) for knob in knobs), *_figures(run, result)]
        for label, result in results
    ]
    paragraphs = [
        about_the_comparison(run),
        about_the_program(run),
        _cache(run),
        _other_shortcuts(run),
        _verdict(run),
        _breakdown(run),
        _device(run),
        *_ranks(run),
    ]
    return Summary(
        headline=headline(run),
        header=["", *knobs.values(), "samples/s", "waiting", "memory"],
        rows=rows,
        paragraphs=[printable(text) for text in paragraphs if text],
        code=_code(run),
        findings=[Finding(printable(f.code), printable(f.message)) for f in run.findings],
        footer=_footer(run, any(result.replayed for _, result in results)),
    )


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else str(value)


def _knob_cell(run: Run, result: PooledResult, knob: str) -> str:
    """An untuned loader runs with knobs that its settings do not show."""
    return cell(True if knob == "is_fast" and run.also_on else getattr(result.settings, knob))


def _labelled(run: Run) -> list[tuple[str, PooledResult]]:
    best = run.recommended
    if run.yours and run.yours.settings == best.settings:
        results = [("> yours", best)]
    else:
        results = [("  yours", run.yours)] if run.yours else []
        results.append(("> recommended", best))
    return results + [(f"  {_compared(other, best)}", other) for other in run.others[:2]]


def _compared(other: PooledResult, best: PooledResult) -> str:
    low, high = ratio_interval(other, best)
    if high < 1 - _ALIKE:
        return "slower"
    if low > 1 + _ALIKE:
        return "faster"
    gap = abs(other.samples_per_second / best.samples_per_second - 1)
    return "as fast" if gap <= _ALIKE else "unclear"


def _figures(run: Run, result: PooledResult) -> list[str]:
    speed = result.samples_per_second
    measured = f"{format_rate(speed)} ± {format_rate(speed * result.error)}"
    return [
        measured if run.basis_of(result) == "measured" else f"~{format_rate(speed)}",
        "-" if run.step == "none" else f"{result.waiting:.0%}",
        f"~{format_bytes(result.host_memory_bytes)}",
    ]


def _cache(run: Run) -> str:
    found, best = run.workload.shortcuts, run.recommended
    if not (found and run.cache and best.settings.caches):
        return ""
    calls = " and ".join(filter(None, [", ".join(found.calls[:-1]), *found.calls[-1:]]))
    kept = f"each sample {found.cut}" if found.cut else f"the results of {calls}"
    folder = run.cache.folder if found.cut else run.keep_dir
    size = format_bytes(found.cache_bytes * found.ranks)
    place = "memory" if found.is_in_memory else folder
    text = f"The cache keeps {kept}: {'~' if found.rows else 'up to '}{size} in {place}"
    text += f", for ~{found.share:.0%} of the data" if found.rows else ""
    if found.source_bytes and found.rows:
        text += f", whose files take ~{format_bytes(found.source_bytes * found.rows)}"
    text += (
        "."
        if run.cache.hits is None
        else f". It has answered {run.cache.hits:.0%} of the time so far."
    )
    if found.is_filling:
        return f"{text} The figures are for an epoch that fills it."
    if run.keep_dir and (run.cache.hits or 0) > 0.99:  # an earlier run has filled it
        return text
    first = run.cache.first_samples_per_second
    speed = f"runs at {format_rate(first)} samples/s" if first else "was not timed"
    later = format_rate(best.samples_per_second)
    return f"{text} The first epoch, which fills it, {speed}; later epochs run at {later}."


def _other_shortcuts(run: Run) -> str:
    found, settings, sentences = run.workload.shortcuts, run.recommended.settings, []
    if found and settings.fast_transforms:
        sentences.append(f"Kernels run {', '.join(found.kernels)}.")
        if found.slowest_stage:
            sentences.append(f"The costliest stage that has none is {found.slowest_stage}.")
    sentences += ["Rows in memory are indexed once a batch."] * settings.batched_reads
    if settings.num_workers:
        sentences += ["Buffers are used again."] * settings.shared_slots
        if settings.reuse_workers and (not found or found.can_reuse):
            sentences.append("Workers are kept for as long as the dataset is unchanged.")
        elif found and "reuse_workers" in run.tuned and not settings.persistent_workers:
            sentences.append(
                "Workers start anew for each pass, since reads or the loop change what they hold,"
                " or that cannot be checked."
            )
    return " ".join(sentences)


def _verdict(run: Run) -> str:
    if not run.verdict:
        return ""
    bound, before = run.verdict.bound, run.verdict.bound_before
    was = f" (yours was bound by {BOUNDS[before]})" if before and before != bound else ""
    remedy = _NEXT[bound]
    if bound == "transfer" and all(trial.footprint.batch < MIB for trial in run.trials):
        remedy = "Larger batches would pay for that less often."
    if bound == "cores" and not any(t.settings.num_workers for t in run.trials if t.timing):
        remedy = "With no workers, loading has one core, and takes turns with the step."
    text = f"The job is bound by {BOUNDS[bound]}{was}. {remedy}"
    timing = run.timing(run.recommended.settings)
    if bound == "step" and timing and timing.other_loaders > timing.step:
        waits = format_seconds(timing.other_loaders)
        text = f"The job is bound by another loader, for which each step waits {waits}."
    if bound in ("cores", "storage") and timing and _waits_at_the_start(run, timing):
        text = "The job is bound by the first batch of each pass. After it, loading keeps up."
    if bound == "transfer" and not run.recommended.settings.num_workers:
        text = f"Workers would lose more by {BOUNDS[bound]} than they gain. {remedy}"
    if samples := run.workload.samples:
        epoch = samples / run.recommended.samples_per_second
        saved = (
            samples / run.yours.samples_per_second - epoch
            if run.yours and run.comparison and run.comparison.low > 1
            else 0.0
        )
        text += f" An epoch takes {format_seconds(epoch)}"
        text += f", {format_seconds(saved)} less than before." if saved > 0.03 * epoch else "."
    return text


def _waits_at_the_start(run: Run, timing: Timing) -> bool:
    """As a short validation does."""
    best, samples = run.recommended, run.workload.samples
    if not (samples and best.settings.num_workers and timing.reads) or run.step == "none":
        return False
    start = timing.startup_seconds + fmean(map(sum, timing.reads))
    waited = best.waiting * samples / best.samples_per_second
    return timing.waiting < _KEEPS_UP < best.waiting and start > waited / 2


def _breakdown(run: Run) -> str:
    loading = [part for part in run.breakdown if part.kind != "step"]
    total = sum(part.seconds for part in loading)
    if not total:
        return ""
    largest = sorted(loading, key=lambda part: -part.seconds)[:5]
    shares = [f"{p.name} ~{p.seconds / total:.0%}" for p in largest if p.seconds > 0.02 * total]
    steps = [
        f" The step takes {format_seconds(p.seconds)}." for p in run.breakdown if p.kind == "step"
    ]
    return f"Loading a batch takes {format_seconds(total)}: {', '.join(shares)}.{''.join(steps)}"


def _device(run: Run) -> str:
    card, reserved = run.card, run.recommended.device_memory_bytes
    facts = [f"the step reserved {format_bytes(reserved)}"] if reserved else []
    if card and card.total_bytes:
        facts.append(f"the card has {format_bytes(card.total_bytes)}")
    if card and card.others_bytes:
        facts.append(f"other processes hold {format_bytes(card.others_bytes)}")
    if card and card.utilisation is not None:
        facts.append(f"it was {card.utilisation:.0%} busy with these settings")
    return f"{card.name if card else 'Device'}: {', '.join(facts)}." if facts else ""


def _ranks(run: Run) -> list[str]:
    """A paragraph for each node. Of many, those whose ranks wait the longest."""
    nodes: dict[str, list[RankResult]] = {}
    for one in run.ranks:
        nodes.setdefault(one.node, []).append(one)
    shown = sorted(nodes, key=lambda node: -max(one.waiting for one in nodes[node]))[:_NODES_SHOWN]
    paragraphs = [
        f"On {node}, with {plural(ranks[0].cores, 'core')} for each rank: "
        + "; ".join(
            f"rank {one.rank} has {plural(one.settings.num_workers, 'worker')} and waits"
            f" {one.waiting:.0%}"
            for one in ranks
        )
        + "."
        for node, ranks in nodes.items()
        if node in shown
    ]
    rest = len(nodes) - len(shown)
    return paragraphs + ([f"--json also lists {plural(rest, 'other node')}."] if rest else [])


def _code(run: Run) -> list[str]:
    config = config_of(run)
    if any(run.settings.read_knobs) or run.also_on or run.keep_dir:
        if run.program and run.program.seconds:
            return ["# To reuse this, save it with -o FILE, and then: autotune run --config FILE"]
        return ["# Save the config, then:", 'loader = autotune.load("loader.json").apply(loader)']
    arguments = [f"{k}={v}" for k, v in config.kwargs().items() if v is not None]
    lines = [f"DataLoader(..., {', '.join(arguments)})"] if arguments else []
    return lines + statements(config)


def _footer(run: Run, replayed: bool) -> str:
    limits = run.limits
    took = "" if run.step == "live" else f" in {format_seconds(run.seconds)}"
    text = f"{plural(len(run.trials), 'trial')}{took} on {plural(limits.cores, 'core')}."
    if limits.ranks > 1 or run.world_size > 1:
        text += f" All values are per process, with {plural(limits.ranks, 'rank')} on the node."
    notes = {
        "none": " No step was given: training may need fewer workers, and gain less.",
        "live": " Measured during training."
        + (" The speed of your settings is worked out from timed reads." if replayed else ""),
        "here": " Settings with no workers ran against a replay of the step." if replayed else "",
    }
    return f"{text}{notes.get(run.step, '')} ~ marks an estimate; other figures are measured."
