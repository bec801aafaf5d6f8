"""Which cache a dataset gets, and how much room."""

from dataclasses import replace

import pytest

from autotune.fast.capacity import beside_all_workers, cache_capacity
from autotune.fast.options import FastOptions
from autotune.fast.survey import TOO_LARGE, TOO_QUICK, _joined
from autotune.schema.records import Limits, Shortcuts
from autotune.schema.units import MIB

READS = Shortcuts(read_cpu=0.01, kernel_cpu=0.01, rows=100, sample_bytes=MIB, room=200 * MIB)


@pytest.mark.parametrize(
    ("by_cut", "by_calls", "cut", "calls"),
    [(0.001, 0.005, "whole", ()), (0.001, 0.001, "", ("imread",)), (0.001, 0.0099, "whole", ())],
    ids=["the faster", "a tie", "calls that save nothing"],
)
def test_the_faster_cache_is_used_and_on_a_tie_the_one_that_skips_no_code(
    by_cut, by_calls, cut, calls
):
    samples = replace(READS, cut="whole", hit_cpu=by_cut)
    found = _joined(samples, replace(READS, calls=("imread",), hit_cpu=by_calls), FastOptions())
    assert (found.cut, found.calls) == (cut, calls)


def test_a_cache_for_a_sliver_of_the_data_is_left_out():
    small = replace(READS, room=5 * MIB)
    found = _joined(replace(small, cut="whole"), replace(small, calls=("imread",)), FastOptions())
    assert not found.is_cached and found.why_no_cache == TOO_LARGE


@pytest.mark.parametrize(
    ("rows", "read", "why"),
    [(10**6, 25e-6, TOO_QUICK), (60_000, 25e-6, ""), (10**6, 200e-6, "")],
    ids=["many quick reads", "few of them", "slower ones"],
)
def test_a_cache_must_repay_its_filling(rows, read, why):
    reads = replace(READS, read_cpu=read, kernel_cpu=read, rows=rows, sample_bytes=100)
    samples = replace(reads, cut="whole", hit_cpu=10e-6, fill_cpu=read + 50e-6)
    found = _joined(samples, reads, FastOptions())
    assert (found.is_cached, found.why_no_cache) == (not why, why)


@pytest.mark.parametrize(("rows", "room"), [(100, 150), (1000, 52)])
def test_workers_come_first_where_most_reads_would_remain(rows, room):
    limits = Limits(2, 300 * MIB, memory_source="memory_limit")
    found = replace(READS, rows=rows, room=cache_capacity(limits, None, 20 * MIB))
    assert beside_all_workers(found, limits, 20 * MIB).room == room * MIB


@pytest.mark.parametrize(("by_calls", "cut"), [(0.0025, ""), (0.005, "whole")])
def test_a_kept_store_gives_way_only_to_a_far_faster_cache(by_calls, cut):
    samples = replace(READS, cut="whole", hit_cpu=0.001)
    calls = replace(READS, calls=("imread",), hit_cpu=by_calls)
    found = _joined(samples, calls, FastOptions(keep_dir="kept"))
    assert (found.cut, found.calls) == (cut, ("imread",))
