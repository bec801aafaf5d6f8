"""Why two runs may differ, other than by their code."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.machine.fingerprint import differences
from autotune.schema.records import Finding, Fingerprint, Run

_STEPS = {"none": "no step", "step_time": "a wait of step_time", "live": "the training loop"}


def was_busy(run: Run) -> bool:
    return any(finding.code == "busy-machine" for finding in run.findings)


def cautions(old: Run, new: Run) -> Iterator[Finding]:
    if changed := differences(_machine(old), _machine(new)):
        yield Finding(
            "other-machine",
            f"The machines differ: {'; '.join(changed)}. That alone may explain a change. Record"
            " both runs on one machine.",
        )
    changed = differences(_data(old), _data(new))
    steps = [_STEPS.get(run.step, "the step") for run in (old, new)]
    if steps[0] != steps[1]:
        changed.append(f"trials ran with {steps[0]}, now with {steps[1]}")
    if changed:
        yield Finding("other-job", f"The jobs differ: {'; '.join(changed)}.")
    if busy := [name for name, run in (("old", old), ("new", new)) if was_busy(run)]:
        yield Finding(
            "busy-machine",
            f"The machine was busy during the {' and the '.join(busy)} run, which can hide a change"
            " of the speed or the step. Record it again when the machine is quiet.",
        )


def _machine(run: Run) -> Fingerprint:
    one = run.fingerprint
    return Fingerprint(one.cores, one.memory_bytes, one.gpu, one.ranks, one.start_method)


def _data(run: Run) -> Fingerprint:
    return replace(
        run.fingerprint, cores=None, memory_bytes=None, gpu=None, ranks=None, start_method=None
    )
