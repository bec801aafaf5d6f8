"""`autotune plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.cli.options import Html, Json, Markdown, Output, Text
from autotune.cli.output import check_outputs, note, show_summary
from autotune.errors import TuneError
from autotune.schema import files
from autotune.schema.arguments import parse_seconds
from search_spaces.text import parse_bytes

TITLE = "DataLoader plan"
MOST = 4096  # cores or ranks of one node
LONGEST_STEP = 3600.0


def plan(
    file: Annotated[Path, Argument(help="A run, from --record or Result.save.")],
    step_time: Annotated[Text, Option(help="How long a step will take: 0.008, or 8ms.")] = None,
    cores: Annotated[
        int | None, Option(min=1, max=MOST, help="The cores of a node, which its ranks share.")
    ] = None,
    ranks_per_node: Annotated[
        int | None, Option(min=1, max=MOST, help="The ranks on each node.")
    ] = None,
    base_memory: Annotated[
        Text, Option(help="What a rank takes without its loading. By default 4GiB is allowed.")
    ] = None,
    output: Output = None,
    html: Html = None,
    json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Forecast a saved run on another machine, or find the fewest cores that it needs."""
    from autotune.cli.saved_run import load_measured_run
    from autotune.planning.plan import make_plan
    from autotune.report.plan import plan_as_json, summarise_plan

    check_outputs(output, html, None, reading=file, html_title=TITLE)
    seconds = None if step_time is None else parse_seconds(step_time, "--step-time")
    if seconds and seconds > LONGEST_STEP:
        raise TuneError(f"--step-time {step_time} is over an hour. Give a unit, as in 8ms.")
    try:
        base = None if base_memory is None else parse_bytes(base_memory)
    except ValueError as error:
        raise TuneError(f"--base-memory: {error}.") from None
    made = make_plan(load_measured_run(file), cores, ranks_per_node, seconds, base)
    summary = summarise_plan(made)
    if json:
        print(plan_as_json(made))
    else:
        show_summary(summary, markdown)
    if output:
        made.config.save(output)
    if html:
        from autotune.report.html import summary_page
        from autotune.report.plan_plot import plan_plots

        files.write_text(html, summary_page(TITLE, summary, plan_plots(made)))
    if saved := [str(path) for path in (output, html) if path]:
        note(f"Saved {', '.join(saved)}.")
