"""Whether reads may move from the training process into workers, or back. Judges; reads nothing."""

from collections.abc import Collection, Sequence

from autotune.checks.clearance import Clearance
from autotune.checks.dataset_profile import DatasetProfile
from autotune.checks.file_writes import held_for_writes
from autotune.process.stand_ins import Use
from autotune.schema.records import Failure, Finding, Settings
from autotune.schema.units import plural
from autotune.state.snapshot import ROWS_ADVICE

OVERRIDE = (
    "To use workers anyway, pin num_workers in the space, or give the loader workers yourself under"
    " `adaptive` and `autotune run`."
)
_OPEN_LATER = "Open it on the first read in each process, as when os.getpid() has changed."
_USES = {"connection": "a connection", "pipe": "a pipe", "log": "a pipe"}


def listed(paths: Sequence[str]) -> str:
    paths = list(dict.fromkeys(paths))
    return ", ".join(paths[:4]) + (f" and {len(paths) - 4} more" if len(paths) > 4 else "")


def judge_profile(profile: DatasetProfile, given: Settings) -> Clearance:
    clearance, effects = Clearance(), profile.effects
    if effects.inherited_handles:
        clearance.add(shared_handle(f"Reads may use {listed(effects.inherited_handles)}", given))
    if effects.lasting_writes:
        clearance.add(lasting_writes(effects.lasting_writes, given))
    if (effects.batches_are_views or effects.batches_hold_originals) and not given.num_workers:
        message = (
            "Batches hold objects or memory of the dataset's own. From a worker they would be"
            " copies, which pass no change on. Return a copy or an index in their place."
            f" {OVERRIDE}"
        )
        clearance.add(Clearance(findings=[Finding("fork-unsafe", message)], keeps_side=True))
    if (effects.batches_are_views or effects.batches_hold_originals) and given.num_workers:
        clearance.add(
            needs_workers(
                "A batch shares memory with the dataset or between its parts, so a step's write"
                " could change both"
            )
        )
    if effects.batches_are_swapped:
        message = (
            "Batches hold arrays in another byte order than this machine's, which they lose on the"
            " way from a worker. Convert them in the read, with astype."
        )
        clearance.add(Clearance(findings=[Finding("fork-unsafe", message)], keeps_side=True))
    if effects.may_write_shared and not given.num_workers:
        message = (
            f"Some reads may write to {listed(effects.may_write_shared)}, which processes share."
            f" Workers would do so early, and for batches that the loop never takes. {OVERRIDE}"
        )
        clearance.add(Clearance(findings=[Finding("fork-unsafe", message)], keeps_side=True))
    if effects.repeated_draws and not given.num_workers:
        clearance.add(repeated_draws(effects.repeated_draws))
    if profile.fork_warning:
        message = (
            f'A library does not survive a fork whole: "{profile.fork_warning[:160]}"'
            " Workers lose its threads, and may repeat the warning. For tokenizers, set"
            " TOKENIZERS_PARALLELISM=false; or do not use the library before the workers start."
        )
        clearance.add(Clearance(findings=[Finding("lost-threads", message)]))
    return clearance


def shared_handle(evidence: str, given: Settings) -> Clearance:
    message = f"{evidence}, which was opened before any worker and which all would share."
    if given.num_workers > 1:
        message += f" Your {plural(given.num_workers, 'worker')} do, and may mix up samples."
    finding = Finding("fork-unsafe", f"{message} {_OPEN_LATER} {OVERRIDE}")
    return Clearance(findings=[finding], trusted=set(range(given.num_workers + 1)))


def lasting_writes(paths: Sequence[str], given: Settings) -> Clearance:
    if given.num_workers:
        clearance = needs_workers(f"Reads write to {listed(paths)}")
    else:
        message = (
            f"Reads write to {listed(paths)}. Each worker would write to a copy, which the program"
            " never sees. Return such values with the sample, or copy what is changed in place."
            f" {OVERRIDE}"
        )
        clearance = Clearance(findings=[Finding("fork-unsafe", message)], keeps_side=True)
    clearance.may_turn_on_persistence = False  # the writes would pile up over the epochs
    return clearance


def needs_workers(evidence: str) -> Clearance:
    message = (
        f"{evidence}. Your workers each hold a copy, and with none that would change. So the loader"
        " keeps at least one. To go without anyway, pin num_workers to 0 in the space."
    )
    return Clearance(findings=[Finding("needs-workers", message)], keeps_side=True)


def loop_writes(paths: Sequence[str]) -> Clearance:
    message = (
        f"The loop changes {listed(paths)} in mid-epoch, and reads use that. Workers would hold an"
        f" older copy, and read ahead. Make the change between epochs. {OVERRIDE}"
    )
    return Clearance(findings=[Finding("changed-in-loop", message)], keeps_side=True)


def repeated_draws(source: str) -> Clearance:
    message = (
        f"Reads draw from {source}, and every worker would repeat the same random numbers. Seed"
        f" it in worker_init_fn from get_worker_info().seed. {OVERRIDE}"
    )
    return Clearance(findings=[Finding("repeated-augmentation", message)], keeps_side=True)


def unchecked_state(objection: str) -> Clearance:
    message = (
        f"Workers could miss a change that the loop makes, since {objection}. {ROWS_ADVICE} Or give"
        " the loader a worker yourself: the count is then tuned from there."
    )
    return Clearance(findings=[Finding("unchecked-state", message)], keeps_side=True)


def stale_workers(paths: Sequence[str]) -> Finding:
    message = (
        f"The loop changes {listed(paths)}, and reads use that. But your persistent workers"
        " keep the copy that they started with, and never see the change. Set"
        " persistent_workers=False, or keep it in a multiprocessing.Value."
    )
    return Finding("stale-workers", message)


def judge_channels(used: Collection[Use], given: Settings) -> Clearance:
    """`used` is what a child's reads tried of the program's sockets and pipes."""
    if not used:
        return Clearance()
    clearance = shared_handle(f"Reads use {_USES[min(used)]} of the program's", given)
    if set(used) == {"log"}:  # any number of workers may write to it
        return Clearance() if given.num_workers else clearance
    clearance.trusted = {given.num_workers}
    return clearance


def judge_failure(failure: Failure, used: Collection[Use], given: Settings) -> Clearance:
    if failure.cause == "writes":
        return held_for_writes(failure.reason[0].upper() + failure.reason[1:], given)
    if failure.cause != "deadlock":
        return judge_channels(used, given)
    message = (
        f"In a fork, {failure.reason}, and so hung. Start thread pools on the first read in each"
        " process, as when os.getpid() has changed. To use workers anyway, give the loader some"
        ' with multiprocessing_context="spawn".'
    )
    return Clearance(findings=[Finding("fork-unsafe", message)], trusted={0, given.num_workers})
