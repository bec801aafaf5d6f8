"""The plot of two runs side by side."""

from matplotlib.axes import Axes

from autotune.comparison.difference import Difference, Stage
from autotune.report.difference import NAME_WIDTH, notable_stages
from autotune.report.plots import BLUE, MUTED, as_svg
from autotune.schema.units import format_seconds
from autotune.schema.wording import printable

_MOST_STAGES = 8


def difference_plots(difference: Difference) -> dict[str, str]:
    largest = sorted(notable_stages(difference), key=lambda stage: -max(stage.old, stage.new))
    stages = largest[:_MOST_STAGES]
    if step := difference.changes.get("step"):
        stages.append(Stage("step", step.old, step.new))
    return {"Where a sample's time goes": as_svg(_stages, stages)} if stages else {}


def _stages(axes: Axes, stages: list[Stage]) -> None:
    for label, shift, colour in (("old", -0.2, MUTED), ("new", 0.2, BLUE)):
        seconds = [getattr(stage, label) for stage in stages]
        places = [place + shift for place in range(len(stages))]
        bars = axes.barh(places, [1e3 * one for one in seconds], 0.38, color=colour, label=label)
        axes.bar_label(bars, [format_seconds(one) for one in seconds], padding=3)
    axes.set_yticks(range(len(stages)), [printable(stage.name)[:NAME_WIDTH] for stage in stages])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("ms for one sample (the split is estimated)")
