"""The stage that answers library calls from the store, and runs transforms through the kernels."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch.utils.data import get_worker_info

from autotune.engine.stages import Fetch, Layer, Stage
from autotune.fast import pixels
from autotune.fast.calls import pillow
from autotune.fast.calls.answers import Answers
from autotune.fast.calls.cache import call_patches
from autotune.fast.calls.store import CallStore
from autotune.fast.kernels.pipelines import Pipelines
from autotune.loaders.batches import leaves
from autotune.loaders.patches import Patch, Slot, patched, sending_originals
from autotune.platform.threads import on_the_main_thread
from autotune.state.walk import Reads, ReadWalk

CORE_WORDS = {"im", "frombytes"}  # by which code can hand an image's core to C without loading it
PADDED = "RGBX"  # shows the spare byte of each pixel, which differs in our images


class LibraryStage(Stage):
    layer = Layer.LIBRARIES

    def __init__(
        self, store: CallStore | None, has_kernels: bool, tally: CallStore | None = None
    ) -> None:
        self._tally = tally
        self.answers = Answers(store) if store else None
        is_cached = partial(pillow.is_worth_keeping, self.answers) if self.answers else None
        self.pipelines = Pipelines(is_cached) if has_kernels else None
        self._aliases: list[Slot] | None = None  # such as the user's `from cv2 import imread`
        self._patches: list[Patch] = []
        self._modules, self._would_notice = 0, False

    def __reduce__(self) -> tuple[object, ...]:
        return LibraryStage, self.signature

    @property
    def signature(self) -> tuple[CallStore | None, bool, CallStore | None]:
        store = self.answers.store if self.answers else None
        return store, self.pipelines is not None, self._tally

    @contextmanager
    def opened(self, reads: Reads) -> Iterator[None]:
        """Around the reads of one batch."""
        if self._modules != len(sys.modules):  # a read may import its library
            self._modules, self._patches = len(sys.modules), self._patches_for(reads)
        if self.pipelines:
            self.pipelines.begin_batch()
        if self.answers:
            self.answers.is_open = True
        try:
            with patched(self._patches):
                yield
        finally:
            if self.answers:
                self.answers.is_open = False
                self.answers.decoded.clear()
                self.answers.store.save_counts(self._tally)

    def _patches_for(self, reads: Reads) -> list[Patch]:
        if not (self.answers or self.pipelines):
            return []
        if self._aliases is None:
            walk = ReadWalk(reads, in_a_fork=True)
            self._aliases = walk.functions
            self._would_notice = PADDED in walk.code.names or walk.compiles
            if self.answers:
                self.answers.looks_inside_images = bool(CORE_WORDS & walk.code.users_names)
        if self._would_notice:
            return []
        patches = self.pipelines.patches() if self.pipelines else []
        patches += call_patches(self.answers, self._aliases) if self.answers else []
        return patches if get_worker_info() else [*patches, sending_originals()]

    def fetch(self, reads: Reads, request: object, inner: Fetch) -> object:
        if not on_the_main_thread():
            return inner(request)  # the patches of two threads would end out of turn
        with self.opened(reads):
            batch = inner(request)
            if (
                self.answers
                and self.answers.decoded
                and "PIL.Image" in sys.modules
                and not get_worker_info()
            ):
                for _, leaf in leaves(batch):  # the loop's code is not known
                    pixels.read(leaf)
            return batch


@contextmanager
def answered_from(store: CallStore | None, reads: Reads) -> Iterator[None]:
    """For a child that only checks reads: it adds nothing to the store, nor to its counts."""
    if store is None:
        yield
        return
    store.is_full = True
    with LibraryStage(store, False).opened(reads):
        try:
            yield
        finally:
            store.counts.clear()
