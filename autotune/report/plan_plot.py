"""A plan's plot."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from autotune.planning.plan import Plan
from autotune.planning.scenario import as_measured
from autotune.report.plots import BLUE, GREEN, MUTED, as_svg


def plan_plots(plan: Plan) -> dict[str, str]:
    return {"Speed against cores": as_svg(_cores, plan)}


def _cores(axes: Axes, plan: Plan) -> None:
    planned = plan.planned
    speeds = [one.samples_per_second for one in plan.curve]
    axes.plot([one.scenario.cores for one in plan.curve], speeds, color=BLUE, label="estimated")
    if planned.ceiling and planned.ceiling < 3 * max(speeds):
        axes.axhline(planned.ceiling, color=MUTED, linestyle=":", label="the step alone")
    run = (as_measured(plan.run).cores, plan.run.recommended.samples_per_second)
    axes.plot(*run, "s", color=MUTED, label="the run")
    axes.plot(planned.scenario.cores, planned.samples_per_second, "D", color=GREEN, label="planned")
    axes.set_xlabel("cores of a node")
    axes.set_ylabel("samples/s for each rank")
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
