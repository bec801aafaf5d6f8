"""`autotune tune`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from autotune.cli.options import (
    TARGET_HELP,
    Html,
    Json,
    Keep,
    Knobs,
    Markdown,
    MemoryLimit,
    Output,
    Ranks,
    Record,
    Space,
    StaticData,
    Step,
    StepTime,
    Text,
    Verbose,
    read_space,
)
from autotune.cli.output import (
    INTERRUPTED,
    check_outputs,
    note,
    save,
    show,
    users_output_on_stderr,
)
from autotune.cli.targets import resolve


def tune(
    target: Annotated[str, Argument(help=TARGET_HELP)],
    step: Step = None,
    step_time: StepTime = None,
    space: Space = None,
    knobs: Knobs = None,
    time_budget: Annotated[str, Option(help="The longest to tune for: 90, or 2m.")] = "120",
    memory_limit: MemoryLimit = None,
    static_data: StaticData = False,
    keep: Keep = None,
    device: Annotated[Text, Option(help="Where batches go, like cuda:0.")] = None,
    run_step: Annotated[str, Option(help="Where the step runs: auto, child or here.")] = "auto",
    ranks_per_node: Ranks = None,
    cache: Annotated[Path | None, Option(help="A folder of results to reuse.")] = None,
    cache_key: Annotated[Text, Option(help="Tells apart jobs that look alike.")] = None,
    seed: Annotated[int, Option(help="Seeds the trials.")] = 0,
    output: Output = None,
    html: Html = None,
    record: Record = None,
    json: Json = False,
    markdown: Markdown = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    verbose: Verbose = False,
) -> None:
    """Time a loader under several settings, and recommend the best."""
    check_outputs(output, html, record)
    from autotune.schema.arguments import parse_memory_limit, parse_seconds

    searched = read_space(space, knobs, static_data, keep)
    parse_memory_limit(memory_limit)  # before the target is imported, which may take long
    parse_seconds(time_budget, "time_budget")
    try:
        with users_output_on_stderr():
            source, step_function = resolve(target), resolve(step)
            from autotune import api

            result = api.tune(
                source,
                step_function,
                step_time=step_time,
                space=searched,
                time_budget=time_budget,
                memory_limit=memory_limit,
                device=device,
                run_step=run_step,  # type: ignore[arg-type]
                ranks_per_node=ranks_per_node,
                cache=cache,
                cache_key=cache_key,
                seed=seed,
                progress=False if quiet else None,
            )
    except KeyboardInterrupt as interrupt:
        so_far = getattr(interrupt, "result", None)
        note(f"Interrupted; nothing was saved. {'So far:' if so_far else 'No trial finished.'}")
        if so_far:
            show(so_far._run, json, markdown)
        raise typer.Exit(INTERRUPTED) from None
    from autotune.machine.ranks import is_lead_rank

    if is_lead_rank():
        show(result._run, json, markdown)
        save({"train": result._run}, output, html, record)
