"""The `autotune` command. Each subcommand imports torch only as it runs, so `--help` is quick."""

import sys

import typer

from autotune.cli import check, compare, export, plan, report, run, selftest, store, tune
from autotune.cli.output import FAILED, note
from autotune.errors import TuneError

app = typer.Typer(
    help="Find the best PyTorch DataLoader settings by timing your real loader.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(tune.tune)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(report.report)
app.command()(plan.plan)
app.command()(compare.compare)
app.command()(check.check)
app.command()(export.export)
app.command()(store.store)
app.command()(selftest.selftest)


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="autotune")
    except TuneError as error:
        note(f"Error: {error}")
        sys.exit(FAILED)
