"""What a setting would take of memory, shared memory and open files, over a whole epoch."""

import math
from collections.abc import Sequence

from autotune.schema.records import Footprint, Limits, Settings, State, Trial, Workload

_IN_HAND = 2  # the batch in the step, and the next as it is received
_FILES_PER_WORKER = 5
_FILES_PER_LOADER = 8
_COLLATED_TENSORS = 8  # a batch with more has some for each sample


class MemoryForecast:
    def __init__(self, trials: Sequence[Trial], workload: Workload, limits: Limits) -> None:
        self.workload, self.limits = workload, limits
        self._seen = [(t.settings, t.footprint) for t in trials if t.footprint.largest_batch]
        self._cache: dict[tuple[int | None, bool], tuple[Footprint, float, int]] = {}

    def _like(self, settings: Settings) -> tuple[Footprint, float, int]:
        """The most similar footprint, how much larger our batches are, and a worker's bytes."""
        key = (settings.batch_size, settings.num_workers > 0)
        if key not in self._cache:
            size = settings.size

            def distance(seen: tuple[Settings, Footprint]) -> tuple[bool, float, int]:
                other_kind = (seen[0].num_workers > 0) != key[1]
                return other_kind, abs(math.log(seen[0].size / size)), -seen[1].main

            known, footprint = min(self._seen, key=distance, default=(settings, Footprint()))
            scale = size / known.size
            same = [f for s, f in self._seen if s.num_workers and s.batch_size == known.batch_size]
            if same:
                own = sum(f.per_worker for f in same) / len(same) + (scale - 1) * footprint.batch
            else:
                own = self.workload.worker_bytes + scale * footprint.batch
            self._cache[key] = footprint, scale, int(max(0, own))
        return self._cache[key]

    def _largest(self, settings: Settings) -> float:
        """By the heaviest samples seen in any trial."""
        per_sample = (f.largest_batch / s.size for s, f in self._seen)
        return max(per_sample, default=0.0) * settings.size

    def _queue_bytes(self, settings: Settings) -> float:
        footprint, scale, _ = self._like(settings)
        return settings.queued * footprint.batch * scale + self._largest(settings)

    def host_bytes(self, settings: Settings) -> int:
        found = self.workload.shortcuts
        is_held = found and settings.caches and found.is_in_memory
        return self.loading_bytes(settings) + (found.cache_bytes if found and is_held else 0)

    def cache_room(self, settings: Settings) -> int:
        """The most that the cache may take beside the loading, however large samples turn out."""
        found = self.workload.shortcuts
        assert found
        left = self.limits.memory - self.loading_bytes(settings)
        return max(1, min(found.room, left) if found.is_in_memory else found.room)

    def loading_bytes(self, settings: Settings) -> int:
        """With a full queue, and with all that builds up until an epoch's end."""
        footprint, scale, own = self._like(settings)
        batch, queue = footprint.batch * scale, self._queue_bytes(settings)
        if settings.num_workers:
            started = self.workload.worker_bytes + batch
            per_worker = max(own, started + self.copied_bytes(settings))
            queue += settings.num_workers * batch * settings.shared_slots  # those that stand empty
            total = footprint.main + settings.num_workers * per_worker + queue
        else:
            total = max(footprint.main * max(1.0, scale), batch + queue)
        if settings.pin_memory and batch:
            # Pinned blocks are rounded up to a power of two, and stay cached.
            total += (settings.queued + _IN_HAND) * 2 ** math.ceil(math.log2(batch))
        return int(total + self.kept_bytes(settings))

    def copied_bytes(self, settings: Settings) -> float:
        """The pages of the dataset's Python objects that one worker ends up copying."""
        growth = self.workload.growth
        share = 1.0 if settings.keeps_workers else 1 / settings.num_workers
        return growth.copied * (1 - (1 - share) ** growth.samples_per_page)

    def kept_bytes(self, settings: Settings) -> float:
        """A persistent worker meets every sample in the end."""
        copies = settings.num_workers if settings.persistent_workers else 1
        return self.workload.growth.kept_per_sample * (self.workload.samples or 0) * copies

    def shared_bytes(self, settings: Settings) -> int:
        in_flight = self._queue_bytes(settings) + self._largest(settings)
        return (
            int(in_flight * self._like(settings)[0].shared_fraction)
            if settings.queued and not settings.shared_slots
            else 0
        )

    def open_files(self, settings: Settings) -> int:
        """Batches that arrive ahead of their turn keep a descriptor for each tensor."""
        if not settings.num_workers:
            return 0
        if settings.shared_slots:  # two for each slot
            return (
                _FILES_PER_LOADER
                + (_FILES_PER_WORKER + 4) * settings.num_workers
                + 2 * settings.queued
            )
        footprint, scale, _ = self._like(settings)
        tensors = footprint.tensors * (scale if footprint.tensors > _COLLATED_TENSORS else 1)
        prefetch = settings.prefetch_factor or 0
        held = max(prefetch, settings.queued - prefetch) + _IN_HAND
        return int(_FILES_PER_LOADER + _FILES_PER_WORKER * settings.num_workers + held * tensors)

    def exceeded(self, settings: Settings) -> State | None:
        """The limit that these settings would pass, if any."""
        limits = self.limits
        if limits.shared_memory is not None and self.shared_bytes(settings) > limits.shared_memory:
            return "shared-memory"
        if limits.open_files is not None and self.open_files(settings) > max(0, limits.open_files):
            return "open-files"
        # A dataset's own cache may have a bound, and no setting would shrink it.
        unavoidable = 0 if settings.num_workers else self.kept_bytes(settings)
        return "memory" if self.host_bytes(settings) - unavoidable > limits.memory else None
