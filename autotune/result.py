"""What `tune` returns, and its file."""

from __future__ import annotations

from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autotune.config import LoaderConfig, apply_shortcuts, config_of, parse_run, stock_arguments
from autotune.errors import TuneError
from autotune.machine.ranks import is_lead_rank
from autotune.schema import files
from autotune.schema.records import Basis, Finding, Run, Trial

if TYPE_CHECKING:
    from autotune.fast.fast_reads import FastReads
    from autotune.loaders.source import Source


class Result:
    """A recommendation, and the measurements behind it. Print it for the report."""

    def __init__(self, run: Run, source: Source, reads: FastReads | None = None) -> None:
        self._run, self._source, self._reads = run, source, reads

    @property
    def config(self) -> LoaderConfig:
        return config_of(self._run)

    @cached_property
    def loader(self) -> Any:
        """A new loader with the recommended settings. Sets torch's threads if they were tuned."""
        import torch

        from autotune.loaders import rng

        if threads := self.config.threads:
            torch.set_num_threads(threads)
        with rng.keeping_states(rng.global_generators()):
            loader = self._source.build(self._source.given.change(**stock_arguments(self.config)))
        apply_shortcuts(self.config, loader, self._reads)
        return loader

    @property
    def samples_per_second(self) -> float:
        """Of one process over a whole epoch, with the start-up that recurs."""
        return self._run.recommended.samples_per_second

    @property
    def host_memory_bytes(self) -> int:
        """The forecast of what loading adds, comparable with `memory_limit`."""
        return self._run.recommended.host_memory_bytes

    @property
    def speedup(self) -> float | None:
        """Over the loader as given. None where that fails, does not fit or changes the data."""
        return self._run.speedup

    @property
    def basis(self) -> dict[str, Basis]:
        """Whether each figure is "measured", "estimated" or "absent"."""
        return self._run.basis

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._run.findings

    @property
    def trials(self) -> tuple[Trial, ...]:
        return self._run.trials

    def save(self, path: files.PathLike) -> None:
        """Write the whole run, for `autotune report`. Of several ranks, rank 0 writes."""
        if is_lead_rank():
            files.write_text(path, run_as_json(self._run))

    def __repr__(self) -> str:
        from autotune.loaders import rng

        with rng.keeping_states(rng.global_generators()):  # importing rich draws from `random`
            from autotune.report.text import plain_text

        return plain_text(self._run)

    def _repr_html_(self) -> str:
        from autotune.report.html import fragment

        return fragment(self._run)


def run_as_json(run: Run) -> str:
    body = {"basis": run.basis, "run": asdict(run)}
    return files.to_json(
        files.RUN_FORMAT, body, [*run.tuned, *run.also_on, *["static_data"] * run.static_data]
    )


def load_run(path: files.PathLike) -> Run:
    kind, body = files.read_json(path)
    if kind != files.RUN_FORMAT:
        raise TuneError(
            f"{path} is a config, which holds no trials. Write a run with `autotune tune --record`"
            " or Result.save."
        )
    return parse_run(path, body)
