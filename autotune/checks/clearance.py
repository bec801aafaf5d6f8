"""Which settings leave the data as it is, as far as the checks have shown."""

from __future__ import annotations

from dataclasses import dataclass, field

from autotune.schema.records import Finding, Settings


@dataclass
class Clearance:
    """The settings under which the data stays the same."""

    max_workers: float = float("inf")  # more are known to change it
    refused: set[int] = field(default_factory=set)  # so are these counts
    trusted: set[int] | None = None  # where that cannot be told, the only counts to use
    most_by_draws: float = float("inf")  # more would repeat each other's random numbers
    keeps_side: bool = False  # a loader with no workers gets none, and one with some keeps some
    may_turn_on_persistence: bool = True
    findings: list[Finding] = field(default_factory=list)

    @property
    def doubts_the_reads(self) -> bool:
        """Then they are not skipped either."""
        return self.keeps_side or self.trusted is not None or not self.max_workers

    def add(self, other: Clearance) -> None:
        self.max_workers = min(self.max_workers, other.max_workers)
        self.most_by_draws = min(self.most_by_draws, other.most_by_draws)
        self.refused |= other.refused
        if other.trusted is not None:
            self.trusted = other.trusted & (other.trusted if self.trusted is None else self.trusted)
        self.keeps_side |= other.keeps_side
        self.may_turn_on_persistence &= other.may_turn_on_persistence
        known = {finding.code for finding in self.findings}
        self.findings += [finding for finding in other.findings if finding.code not in known]

    def permits(self, settings: Settings, given: Settings, pinned: Settings) -> bool:
        """What the user has or has pinned is taken on trust, unless it is known to do harm."""
        workers = settings.num_workers
        if workers > self.max_workers or workers in self.refused:
            return False
        if self.trusted is not None and workers not in {*self.trusted, pinned.num_workers}:
            return False
        if workers > self.most_by_draws and workers != pinned.num_workers:
            return False
        crosses = bool(workers) not in (bool(given.num_workers), bool(pinned.num_workers))
        if self.keeps_side and crosses and self.max_workers:
            return False
        chosen = given.persistent_workers or pinned.persistent_workers
        return self.may_turn_on_persistence or chosen or not settings.persistent_workers
