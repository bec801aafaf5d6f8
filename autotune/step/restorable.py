"""Whether a step can be undone. Asked before any step runs, and answered alike on every rank."""

import logging
import socket

import torch
from torch import nn

from autotune.errors import TuneError
from autotune.machine.limits import free_memory
from autotune.machine.rank_group import RankGroup
from autotune.schema.units import format_bytes, plural
from autotune.step.parallel import ShardedAccumulation
from autotune.step.state import TrainingState

log = logging.getLogger(__name__)

INSTEAD = "No step was run. Pass step_time=, the seconds that one takes, in place of the step."


def refuse_unless_restorable(state: TrainingState, group: RankGroup) -> None:
    if reason := group.first(_hidden_state(state)):
        raise TuneError(reason)
    needed = state.saved_bytes()
    log.debug("saving %s of training state", format_bytes(needed))
    # No rank has made its copy yet, so each sees what its host has for all of them.
    ranks = group.exchange((socket.gethostname(), needed, free_memory()[0]))
    for host in dict.fromkeys(host for host, *_ in ranks):
        needs, frees = zip(*(figures for name, *figures in ranks if name == host), strict=True)
        if sum(needs) > min(frees):
            whose = f" for {plural(len(needs), 'rank')}" if len(needs) > 1 else ""
            raise TuneError(
                f"Restoring the training state needs a {format_bytes(sum(needs))} copy on the"
                f" host{whose}, and {format_bytes(min(frees))} is free. {INSTEAD}"
            )


def _hidden_state(state: TrainingState) -> str | None:
    if any(nn.parameter.is_lazy(tensor) for tensor in state.tensors):
        return (
            "The model has lazy parameters, which a trial would initialise."
            " Run one forward pass before tuning."
        )
    if ShardedAccumulation(state.modules).is_under_way:
        return "FSDP holds gradients that it has not reduced yet. Tune after an optimizer step."
    for kind in {base for value in state.found for base in type(value).__mro__}:
        if kind is torch.cuda.CUDAGraph:
            return (
                "The step replays a captured CUDA graph, which writes to memory that cannot be"
                f" found and restored. {INSTEAD}"
            )
        if kind.__name__ == "DeepSpeedEngine":
            return (
                "The step uses a DeepSpeed engine, whose partitioned weights and optimizer only its"
                f" own checkpoints restore. {INSTEAD}"
            )
    return None
