"""Finds out, by running a dataset's reads in a child, which shortcuts give the same samples."""

from __future__ import annotations

import itertools
import logging
import math
from dataclasses import replace
from functools import partial
from multiprocessing.managers import BaseProxy

from torch.utils.data import DataLoader, IterableDataset, default_collate

from autotune.fast import batched, handover
from autotune.fast.capacity import cache_capacity
from autotune.fast.comparison import SEEDS, SPLIT, Cost, Option, ReadComparison, Unfit
from autotune.fast.cut import read_one
from autotune.fast.kept_draws import keeper_of_draws
from autotune.fast.options import FastOptions
from autotune.fast.pipelines import pipelines_of, stages_of
from autotune.fast.reader import is_position
from autotune.fast.state import DatasetAlone
from autotune.fast.store_file import is_in_memory
from autotune.fast.traces import why_not_skippable
from autotune.loaders import torch_internals
from autotune.loaders.batches import addresses_in, identified_in, size_of
from autotune.loaders.describe import length_of
from autotune.loaders.reachable import reachable
from autotune.platform import system
from autotune.platform.bytecode import attributes_of_others
from autotune.platform.signal_errors import suppress
from autotune.process.messages import MessageFile
from autotune.schema.records import NO_WAITS, Limits, Shortcuts
from autotune.state.probes import outermost
from autotune.state.snapshot import ROWS_ADVICE, SharedWrites, objection
from autotune.state.trace import Inputs, Stopped, Tracer
from autotune.state.walk import ReadWalk
from autotune.state.writes import WriteJudge

log = logging.getLogger(__name__)

MOST_SAMPLES, READ_SECONDS = 12, 0.02  # of one pass over the samples that are compared
WORTH_CACHING = 0.9  # of a read's time, the most that may be left on a hit
AS_GOOD = 1.15  # times the best cut's time: among those, the smallest wins
HELPER_SHARE = 0.3  # of a read, that a function must take for its result to be cached
MOST_HELPERS = 4  # that are tried
MOST_THREADS, LEAST_WAIT = 32, 5e-4  # seconds that a read must wait, to be worth a thread


def none_because(why: str) -> Shortcuts:
    return Shortcuts(why_no_cache=why, why_no_threads=why, why_no_batching=why)


def survey_samples(
    loader: DataLoader, limits: Limits, fast_options: FastOptions, messages: MessageFile
) -> Shortcuts:
    if isinstance(loader.dataset, IterableDataset):
        return none_because("a stream's samples have no index")
    if type(loader.dataset) in (list, tuple, dict, range):
        return none_because("its rows are in memory")
    if loader.batch_sampler is None or not length_of(loader.dataset):
        return none_because("the loader does not make batches from a dataset of known length")
    entries = [list(e) for e in itertools.islice(loader.batch_sampler, MOST_SAMPLES)]
    indices = list(dict.fromkeys(itertools.chain.from_iterable(entries)))[:MOST_SAMPLES]
    if len(indices) < 2 or not all(map(is_position, indices)):
        return none_because("the sampler does not give several integer indices")
    if any(issubclass(type(value), BaseProxy) for value in reachable(loader.dataset, width=16)):
        return none_because("the dataset holds a proxy, whose changes cannot be seen")
    try:
        return _Survey(loader, indices, fast_options, messages).run(
            entries[0], limits, fast_options
        )
    except (Unfit, Stopped) as why:
        return none_because(str(why))


class _Survey:
    def __init__(
        self,
        loader: DataLoader,
        indices: list[int],
        fast_options: FastOptions,
        messages: MessageFile,
    ) -> None:
        self.loader, self.rows = loader, length_of(loader.dataset) or 0
        reads = DatasetAlone(loader.dataset)
        self.judge, self.shared = WriteJudge(reads), SharedWrites(reads)
        tracer, first = Tracer(ReadWalk(reads), fast_options.static_data), Inputs(waits=True)
        with tracer.opened(), tracer.tracing(first):
            self.sample = read_one(loader.dataset, indices[0])  # it opens what is opened lazily
        tracer.hold([first], kept_content=False)
        tracer.follow(ReadWalk(reads))
        self._all_indices = list(indices)
        self.reads = ReadComparison(
            loader.dataset, indices, partial(messages.expect, "batch"), tracer
        )

    def run(self, batch: list[int], limits: Limits, fast_options: FastOptions) -> Shortcuts:
        cost, harmless = self._read_as_stock()
        found = Shortcuts(*cost, rows=self.rows, harmless=harmless, ranks=limits.ranks)
        found = replace(found, scratch=tuple(self.judge.scratch), batch_size=len(batch))
        if costs := self._batched_costs(batch):
            found = replace(found, read_cpu=costs[0], batched_cpu=costs[1], can_batch=True)
            return replace(found, why_no_cache="its rows are in memory", why_no_threads=NO_WAITS)
        room = cache_capacity(limits, fast_options.folder, len(batch) * size_of(self.sample).bytes)
        found = replace(
            found,
            room=min(room, fast_options.most_bytes or room),
            is_in_memory=is_in_memory(fast_options.folder),
            why_no_batching="reads do more than index tensors, or a collate_fn makes the batches",
        )
        walk = ReadWalk(DatasetAlone(self.loader.dataset), shallow=harmless)
        options, why = self._options(found)
        if walk.unseedable:
            options, why = [], f"{walk.unseedable} draws from a generator that cannot be watched"
        elif unchecked := objection(walk, sum(cost) * self.rows) or objection(
            walk, sum(cost) * len(batch), only_large=True
        ):
            options, why = [], f"{unchecked}. {ROWS_ADVICE.rstrip('.')}"
        if not options:
            return replace(found, why_no_cache=why, why_no_threads=why)
        option = _best(options, found)
        found = replace(
            found,
            depth=option.depth,
            is_in_place=option.is_in_place,
            **self._threads(option, cost, len(batch), fast_options),
        )
        if not system.FORKS:
            return replace(found, why_no_cache=system.NEEDS_LINUX)
        if option.hit_cpu > WORTH_CACHING * sum(cost):
            return replace(
                found, why_no_cache="too little of a read's time is in steps that repeat"
            )
        if option.outside:
            return replace(found, why_no_cache=_offer(option, cost))
        identity = self.reads.identity(option, self.rows) if limits.ranks > 1 else ""
        return replace(_with(found, option), identity=identity)

    def _read_as_stock(self) -> tuple[Cost, tuple[str, ...]]:
        """Returns the cost of a sample, and the paths to which reads write harmlessly."""
        reads, judge = self.reads, self.judge
        sample, cost = reads.timed(lambda: read_one(reads.dataset, reads.indices[0]))
        if identified_in(sample) & identified_in(self.sample):
            raise Unfit("samples hold objects of the dataset's, which a copy would not equal")
        is_lasting = not self.loader.num_workers or self.loader.persistent_workers
        if is_lasting and self.loader.collate_fn is not default_collate:
            self._refuse_aliases(sample)
        del reads.indices[max(2, int(READ_SECONDS / max(1e-6, sum(cost)))) :]
        costs = [reads.set_expectation(SEEDS[0])]
        judge.observe(lambda: costs.append(reads.set_expectation(SEEDS[0])))
        costs.append(reads.set_expectation(SEEDS[1]))
        if judge.paths:  # which of them does every read overwrite?
            other = partial(
                reads.outcome, SEEDS[1], lambda: [read_one(reads.dataset, reads.indices[0])]
            )
            other()
            judge.observe(other)
        if lasting := [*judge.lasting(), *judge.used_by_the_script(False), *self.shared.paths()]:
            raise Unfit(f"reads write to {lasting[0]}")
        return min(costs, key=sum), tuple(outermost(judge.paths))

    def _refuse_aliases(self, sample: object) -> None:
        if addresses_in(sample) & addresses_in(self.sample):
            raise Unfit(
                "samples hold lists or arrays of the dataset's, which the collate_fn or the loop"
                " could write to. Return copies"
            )

    def _batched_costs(self, batch: list[int]) -> tuple[float, float] | None:
        """Of a sample, with its collating: in the stock way, and indexed once a batch."""
        read, reads = torch_internals.fetcher_of(self.loader).fetch, self.reads
        if self.loader.collate_fn is default_collate:
            with suppress(Exception):
                ours = partial(batched.read_batch, reads.dataset, batch)
                if why_not_skippable(ours):
                    return None
                if (
                    reads.outcome(SEEDS[0], lambda: [ours()])[0]
                    == reads.outcome(SEEDS[0], lambda: [read(batch)])[0]
                ):
                    return reads.timed(partial(read, batch))[1].cpu / len(batch), reads.timed(ours)[
                        1
                    ].cpu / len(batch)
        return None

    def _options(self, found: Shortcuts) -> tuple[list[Option], str]:
        """The cuts that work, and else why none does."""
        if name := keeper_of_draws(self.reads.dataset, self.judge.last.walk):
            options = list[Option]()
            reasons = [f"{name} fills a cache of its own, and may be random. {SPLIT}"]
        else:
            options, reasons = self._cuts(found)
        least = HELPER_SHARE * (found.read_cpu + found.read_blocked)
        slowest = self.reads.slowest_helpers(least) if system.FORKS and not options else []
        for helper in slowest[:MOST_HELPERS]:
            if why := handover.why_not_skipped(self.reads.dataset, self.judge, helper):
                reasons.append(why)
                continue
            with suppress(Exception):
                return [self.reads.try_helper(helper, found)], ""
        return options, reasons[-1] if reasons else ""

    def _cuts(self, found: Shortcuts) -> tuple[list[Option], list[str]]:
        """After the whole read, and before a pipeline's stages. Also why the others fail."""
        options, reasons = list[Option](), list[str]()
        try:
            options.append(self._try_cut(None))
            if _with(found, options[0]).share == 1:
                return options, reasons
        except Unfit as why:
            reasons.append(str(why))
        stages = [
            max(1, len(stages_of(site.function))) for site in pipelines_of(self.reads.dataset)
        ]
        for depth in range(0 if self._reads_a_transforms_notes(found) else max(stages, default=0)):
            try:
                options.append(self._try_cut(depth))
            except Unfit as why:
                reasons.append(str(why))
                break
        return options, reasons

    def _try_cut(self, depth: int | None) -> Option:
        option = self.reads.try_cut(depth)
        if names := handover.set_for_the_stages(self.loader, self.judge, depth):
            raise Unfit(f"the read sets {names[0]} for its transforms or its collate_fn")
        return option

    def _reads_a_transforms_notes(self, found: Shortcuts) -> bool:
        """As in `self.flip.was_applied`, which a transform that is put off has not yet set."""
        code = self.judge.last.walk.code
        loaded = {name for one in code.codes for name in attributes_of_others(one)}
        inner = (path.rpartition(".")[2] for path in found.harmless if path.count(".") > 1)
        return not (loaded & code.users_names).isdisjoint(inner)

    def _threads(self, option: Option, cost: Cost, size: int, fast_options: FastOptions) -> dict:
        if not fast_options.threads and cost.blocked < max(cost.cpu, LEAST_WAIT):
            return {"why_no_threads": NO_WAITS}
        if option.helper:
            return {"why_no_threads": "the random part of a read cannot be put off"}
        try:
            self.reads.check_side_by_side(option, self._all_indices)
        except Unfit as why:
            return {"why_no_threads": str(why)}
        return {
            "threads": max(2, min(size, MOST_THREADS, math.ceil(sum(cost) / max(cost.cpu, 1e-6))))
        }


def _offer(option: Option, cost: Cost) -> str:
    gain = sum(cost) / max(option.hit_cpu, 1e-6)
    return (
        f"{option.outside}, where a change cannot be seen. If that data stays the same during the"
        f" run, say so with static_data=True or --static-data: a cached read is {gain:,.1f}x as"
        " fast (estimated)"
    )


def _with(found: Shortcuts, option: Option) -> Shortcuts:
    return replace(
        found,
        cut=option.words,
        depth=option.depth,
        helper=option.helper,
        hit_cpu=option.hit_cpu,
        fill_cpu=option.fill_cpu,
        sample_bytes=option.sample_bytes,
    )


def _best(options: list[Option], found: Shortcuts) -> Option:
    """By the time of a sample in later epochs, in which a part of the data may not fit."""

    def seconds(option: Option) -> float:
        share = _with(found, option).share
        return share * option.hit_cpu + (1 - share) * (found.read_cpu + found.read_blocked)

    enough = AS_GOOD * min(map(seconds, options))
    return min(
        (o for o in options if seconds(o) <= enough), key=lambda o: (o.sample_bytes, o.hit_cpu)
    )
