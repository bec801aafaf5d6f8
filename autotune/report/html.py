"""The report as one HTML file that needs no network, and as a notebook cell."""

from pathlib import Path

import jinja2

from autotune.report.summary import Summary, cell, summarise
from autotune.schema.records import Run
from autotune.schema.units import format_bytes, format_rate, format_seconds
from autotune.schema.wording import printable
from search_spaces.knobs import KNOBS


def page(run: Run) -> str:
    from autotune.report.plots import plots

    values = {"summary": summarise(run), "plots": plots(run), "run": run, "knobs": KNOBS}
    return _render("run.html", title="DataLoader tuning report", **values)


def summary_page(title: str, summary: Summary, plots: dict[str, str]) -> str:
    return _render("page.html", title=title, summary=summary, plots=plots)


def fragment(run: Run) -> str:
    return _render("summary.html", summary=summarise(run))


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        cell=cell, bytes=format_bytes, rate=format_rate, seconds=format_seconds, printable=printable
    )
    return environment.get_template(template).render(values)
