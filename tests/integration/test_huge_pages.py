"""Writes to a file in memory, across the borders of huge pages."""

import itertools
import mmap
import multiprocessing
import os
import random

import pytest

from autotune.platform import files, huge_pages
from autotune.platform.huge_pages import HUGE


@pytest.fixture
def descriptor(monkeypatch):
    monkeypatch.setattr(huge_pages, "_bad_tries", 0)
    yield (opened := files.memory_file("test"))
    os.close(opened)


@pytest.mark.parametrize("seed", range(3))
def test_writers_side_by_side_leave_every_byte(descriptor, seed):
    draw = random.Random(seed)
    lengths = [draw.choice([1, 3000, 2**16, 600_000, HUGE, 2 * HUGE + 1]) for _ in range(24)]
    borders = list(itertools.pairwise([0, *itertools.accumulate(lengths)]))
    content = draw.randbytes(sum(lengths))
    os.ftruncate(descriptor, len(content))

    def write(parts):
        for start, end in parts:
            pieces = [content[start : start + 1], content[start + 1 : end]]
            files.write_at(descriptor, pieces, start, is_in_memory=True)

    other = multiprocessing.get_context("fork").Process(target=write, args=(borders[1::2],))
    other.start()
    write(borders[::2])
    other.join()
    assert os.pread(descriptor, len(content) + 1, 0) == content


def test_a_write_past_the_end_extends_the_file(descriptor):
    os.ftruncate(descriptor, 2**16 - 1)
    files.write_at(descriptor, [b"a" * 2**16], 0, is_in_memory=True)
    assert os.pread(descriptor, HUGE, 0) == b"a" * 2**16


def test_a_kernel_that_refuses_is_not_asked_for_long(descriptor, monkeypatch):
    asked = []

    class Refusing(mmap.mmap):
        def madvise(self, option, *span):
            if option == huge_pages._COLLAPSE:
                asked.append(span)
                raise OSError

    monkeypatch.setattr(mmap, "mmap", Refusing)
    os.ftruncate(descriptor, 8 * HUGE)
    files.write_at(descriptor, [content := b"a" * (8 * HUGE)], 0, is_in_memory=True)
    assert len(asked) <= 3 and os.pread(descriptor, len(content), 0) == content
