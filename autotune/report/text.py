"""The report for a terminal or a log, as Markdown, and as JSON."""

import json
import re
import textwrap
from dataclasses import asdict

from rich.text import Text

from autotune.config import config_of
from autotune.report.summary import Summary, summarise
from autotune.schema.records import Run
from search_spaces.knobs import KNOBS

WIDTH = 80
TRACEBACK_LINES = 8


def styled_text(run: Run) -> Text:
    return summary_as_text(summarise(run))


def summary_as_text(summary: Summary) -> Text:
    blocks = [Text(_wrap(summary.headline), "bold"), _table(summary)]
    blocks += [Text(_wrap(paragraph)) for paragraph in summary.paragraphs]
    if summary.code:
        blocks.append(Text("\n".join(_wrap(line, "  ", 13 * " ") for line in summary.code), "cyan"))
    findings = []
    for finding in summary.findings:
        first, *traceback = finding.message.split("\n")
        lines = [_wrap(f"{finding.code}: {first}", rest="  ")]
        lines += [_wrap(line, "    ", "      ") for line in traceback[-TRACEBACK_LINES:] if line]
        findings.append(Text("\n".join(lines)))
        findings[-1].stylize("yellow", 0, len(finding.code))
    blocks += [Text("\n").join(findings)] if findings else []
    return Text("\n\n").join([*blocks, Text(_wrap(summary.footer), "dim")])


def plain_text(run: Run) -> str:
    return styled_text(run).plain


def _wrap(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _table(summary: Summary) -> Text:
    """Too wide a table is turned on its side."""
    cells = [summary.header, *summary.rows]
    for rows, gap in ((cells, "  "), (cells, " "), ([*zip(*cells, strict=True)], "  ")):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            gap.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        if len(lines[0]) <= WIDTH:
            break
    return Text("\n").join(Text(line, "green" if line[0] == ">" else "") for line in lines)


def markdown(run: Run) -> str:
    return summary_as_markdown(summarise(run), "python")


def summary_as_markdown(summary: Summary, language: str = "") -> str:
    """`language` is that of the summary's code."""
    rows = [summary.header, *([row[0][2:], *row[1:]] for row in summary.rows)]
    table = [f"| {' | '.join(map(_literal, row))} |" for row in rows]
    table.insert(1, "|---" + "|--:" * (len(summary.header) - 1) + "|")
    blocks = [
        f"**{_literal(summary.headline)}**",
        "\n".join(table),
        *map(_literal, summary.paragraphs),
    ]
    blocks += ["\n".join([f"```{language}", *summary.code, "```"])] if summary.code else []
    for finding in summary.findings:
        first, _, traceback = finding.message.partition("\n")
        blocks.append(f"- **{_literal(finding.code)}**: {_literal(first)}")
        blocks += [textwrap.indent(traceback, 6 * " ")] if traceback else []
    return "\n\n".join([*blocks, _literal(summary.footer)])


def _literal(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("\n", " "))


def json_report(run: Run) -> str:
    """The fields of a `Result`, and the verdict."""
    body = {
        "config": config_of(run).model_dump(include=set(KNOBS)),
        "samples_per_second": run.recommended.samples_per_second,
        "relative_error": run.recommended.error,
        "host_memory_bytes": run.recommended.host_memory_bytes,
        "speedup": run.speedup,
        "speedup_interval": run.comparison and [run.comparison.low, run.comparison.high],
        "basis": run.basis,
        "program": run.program and {**asdict(run.program), "speedup": run.program_speedup},
        "verdict": run.verdict and asdict(run.verdict),
        "breakdown": [asdict(part) for part in run.breakdown],
        "cache": _cache(run),
        "ranks": [asdict(one) for one in run.ranks],
        "findings": [asdict(finding) for finding in run.findings],
        "trials": [
            {
                "settings": asdict(trial.settings),
                "stage": trial.stage,
                "state": trial.state,
                "samples_per_second": trial.timing and trial.timing.samples_per_second,
                "reason": trial.failure and trial.failure.reason,
            }
            for trial in run.trials
        ],
        "seconds": run.seconds,
    }
    return json.dumps(body, indent=2)


def _cache(run: Run) -> dict[str, object] | None:
    if not (run.cache and (found := run.workload.shortcuts)):
        return None
    return {
        "cut": found.cut,
        "bytes": found.cache_bytes * found.ranks,
        "share": found.share,
        "first_epoch_samples_per_second": run.cache.first_samples_per_second,
    }
