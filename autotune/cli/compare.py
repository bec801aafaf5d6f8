"""`autotune compare`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from autotune.cli.options import Html, Json, Markdown
from autotune.cli.output import MISMATCH, check_outputs, note, show_summary
from autotune.errors import TuneError
from autotune.schema import files

TITLE = "DataLoader comparison"


def compare(
    old: Annotated[Path, Argument(help="The run to compare with, from --record or Result.save.")],
    new: Annotated[Path, Argument(help="The run to judge.")],
    tolerance: Annotated[str, Option(help="The change to allow: 10%, or 0.1.")] = "10%",
    html: Html = None,
    json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Set two saved runs side by side. Exit with 1 on a regression, and with 0 if none."""
    from autotune.cli.saved_run import load_measured_run
    from autotune.comparison.difference import difference_of
    from autotune.report.difference import difference_as_json, summarise_difference

    check_outputs(None, html, None, html_title=TITLE)
    allowed = parse_tolerance(tolerance)
    difference = difference_of(load_measured_run(old), load_measured_run(new), allowed)
    summary = summarise_difference(difference)
    if json:
        print(difference_as_json(difference))
    else:
        show_summary(summary, markdown)
    if html:
        from autotune.report.difference_plot import difference_plots
        from autotune.report.html import summary_page

        files.write_text(html, summary_page(TITLE, summary, difference_plots(difference)))
        note(f"Saved {html}.")
    raise typer.Exit(MISMATCH if difference.regressions else 0)


def parse_tolerance(text: str) -> float:
    """A bare 10 is refused: read as 1000%, it would let every regression through."""
    found = re.fullmatch(r"([0-9]{0,6}\.?[0-9]{1,6})\s*(%?)", text.strip())
    if not found or (not found[2] and float(found[1]) >= 1):
        raise TuneError(f"--tolerance {text!r} is not a share. Give 10%, or 0.1.")
    return float(found[1]) / (100 if found[2] else 1)
