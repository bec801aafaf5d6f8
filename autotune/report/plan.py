"""A plan, in the forms of the report."""

import json
from dataclasses import asdict

from autotune.planning.forecast import Forecast
from autotune.planning.plan import CORES_PER_RANK, ENOUGH, Plan
from autotune.planning.request import MARGIN, NodeRequest
from autotune.planning.scenario import as_measured
from autotune.report.summary import Summary, cell
from autotune.schema.records import Finding, Settings
from autotune.schema.units import MIB, format_bytes, format_rate, format_seconds, plural
from autotune.schema.wording import describe_settings, printable
from search_spaces.knobs import KNOBS

FED = 0.15  # a loop that waits less is bound by its step


def summarise_plan(plan: Plan) -> Summary:
    run, planned, enough = plan.run, plan.planned, plan.enough
    best = run.recommended
    mark = "" if run.basis_of(best) == "measured" else "~"
    rows = [
        [
            "  the run",
            *_settings(as_measured(run).cores, best.settings),
            mark + format_rate(best.samples_per_second),
            "-" if run.step == "none" else f"{mark}{best.waiting:.0%}",
            f"~{format_bytes(best.host_memory_bytes)}",
            "-",
        ],
        _row("> planned", planned),
    ]
    if enough.scenario != planned.scenario:
        rows.append(_row("  enough", enough))
    return Summary(
        headline=_headline(plan),
        header=["", "cores", "workers", "prefetch", "samples/s", "waiting", "memory", "shared"],
        rows=rows,
        paragraphs=[_about_cores(plan), _about_memory(plan)],
        code=[
            line
            for name, lines in request_lines(plan.request).items()
            for line in ("", f"# {_SCHEDULERS[name]}", *lines)
        ][1:],
        findings=[Finding(one.code, printable(one.message)) for one in plan.cautions],
        footer="No trial ran: ~ marks an estimate. Cores are for a node; the table's other"
        " figures are for one rank.",
    )


_SCHEDULERS = {
    "slurm": "SLURM, with one task on each node",
    "kubernetes": "Kubernetes: two keys for the container, and one for its pod",
    "docker": "Docker",
}


def request_lines(request: NodeRequest) -> dict[str, list[str]]:
    cores, memory = request.cores, request.memory_bytes // MIB
    shared = request.shared_memory_bytes // MIB
    return {
        "slurm": [f"#SBATCH --cpus-per-task={cores}", f"#SBATCH --mem={memory}M"],
        "kubernetes": [
            f"resources: {{requests: {{cpu: {cores}, memory: {memory}Mi}}}}",
            "volumeMounts: [{name: shm, mountPath: /dev/shm}]",
            f"volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {shared}Mi}}}}]",
        ],
        "docker": [f"docker run --cpus={cores} --memory={memory}m --shm-size={shared}m IMAGE"],
    }


def _settings(cores: float, settings: Settings) -> list[str]:
    return [f"{cores:g}", cell(settings.num_workers), cell(settings.prefetch_factor)]


def _row(label: str, forecast: Forecast) -> list[str]:
    return [
        label,
        *_settings(forecast.scenario.cores, forecast.settings),
        f"~{format_rate(forecast.samples_per_second)}",
        "-" if forecast.waiting is None else f"~{forecast.waiting:.0%}",
        f"~{format_bytes(forecast.host_memory_bytes)}",
        f"~{format_bytes(forecast.shared_memory_bytes)}",
    ]


def _headline(plan: Plan) -> str:
    planned, scenario = plan.planned, plan.planned.scenario
    text = f"About {format_rate(planned.samples_per_second)} samples/s"
    text += f" for each of {scenario.ranks} ranks" if scenario.ranks > 1 else ""
    text += "" if planned.ceiling else " in loading alone"
    is_cached = planned.settings.caches and plan.run.cache
    text += " from the second epoch," if is_cached else ""
    text += f" on {plural(scenario.cores, 'core')}"
    if scenario.step_seconds:
        text += f" and a step of {format_seconds(scenario.step_seconds)}"
    return f"{text}, with {describe_settings(planned.settings)} (estimated)"


def _about_cores(plan: Plan) -> str:
    enough = plan.enough
    cores = plural(enough.scenario.cores, "core")
    if enough.waiting is not None and enough.waiting < FED:
        return f"The fewest that keep the step fed: {cores}. More gain {1 - ENOUGH:.0%} at most."
    if enough.scenario.cores_per_rank > CORES_PER_RANK[-2]:
        return f"Loading still gains at {cores}, and no more were forecast."
    if any(one.code == "workers-held" for one in plan.cautions):
        return f"With the workers that the plan is held to, more than {cores} would gain little."
    text = f"More than {cores} would gain little."
    if enough.waiting is not None:
        text += (
            f" The step would still wait {enough.waiting:.0%} of the time, for what cores do not"
            " speed up: storage, starting workers or receiving their batches."
        )
    return text


def _about_memory(plan: Plan) -> str:
    return (
        f"The lines below add {MARGIN:.0%} to the memory of loading, and allow each rank"
        f" {format_bytes(plan.request.base_memory_bytes)} for the model and the dataset. A run does"
        " not measure those: set that with --base-memory."
    )


def plan_as_json(plan: Plan) -> str:
    def figures(forecast: Forecast) -> dict[str, object]:
        return {
            "cores": forecast.scenario.cores,
            "num_workers": forecast.settings.num_workers,
            "prefetch_factor": forecast.settings.prefetch_factor,
            "samples_per_second": forecast.samples_per_second,
            "waiting": forecast.waiting,
            "host_memory_bytes": forecast.host_memory_bytes,
            "shared_memory_bytes": forecast.shared_memory_bytes,
        }

    scenario = plan.planned.scenario
    body = {
        "basis": "estimated",
        "config": plan.config.model_dump(include=set(KNOBS)),
        **figures(plan.planned),
        "ranks_per_node": scenario.ranks,
        "step_seconds": scenario.step_seconds,
        "ceiling": plan.planned.ceiling,
        "enough": figures(plan.enough),
        "request": {**asdict(plan.request), **request_lines(plan.request)},
        "curve": [figures(one) for one in plan.curve],
        "findings": [asdict(one) for one in plan.cautions],
    }
    return json.dumps(body, indent=2)
