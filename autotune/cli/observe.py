"""`autotune run --observe`."""

from collections.abc import Sequence

from autotune.cli.output import note
from autotune.diagnosis.observed import bottleneck_of
from autotune.diagnosis.slow_ranks import about_ranks
from autotune.launcher.launch import loader_names
from autotune.launcher.program import started
from autotune.live.run_directory import RunOptions
from autotune.report.observed import closing_text, loader_text
from autotune.schema.observed import Observed
from autotune.schema.records import RankResult


def observe_program(command: Sequence[str], options: RunOptions) -> int:
    """Runs it, prints the report, and returns its exit code."""
    with started(command, options, "observe_hook") as program:
        code = program.process.wait()
        seconds, reports = program.seconds, program.directory.observed()
    by_loader: dict[str, list[Observed]] = {}
    for report in reports:
        by_loader.setdefault(report.loader, []).append(report.seen)
    names = loader_names([*{report.loader: report.role for report in reports}.values()])
    loaders = {
        name: sorted(ranks, key=lambda seen: seen.rank)
        for name, ranks in zip(names, by_loader.values(), strict=True)
    }
    for name, ranks in loaders.items():
        bottleneck = bottleneck_of(max(ranks, key=lambda seen: seen.waiting))
        results = [RankResult(r.rank, r.node, r.cores, r.settings, r.waiting) for r in ranks]
        note("\n" + loader_text(name, ranks, bottleneck, list(about_ranks(results))))
    if loaders:
        note("\n" + closing_text(loaders, seconds, None if options.configs else command))
    else:
        note("autotune: no DataLoader gave a batch, so there is nothing to report.")
    return code
