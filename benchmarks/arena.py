"""Score tuners by whole epochs of a plain DataLoader, beside the best settings known.

    python benchmarks/arena.py                        # every tuner on every workload
    python benchmarks/arena.py --quick                # ours alone, on the ten main workloads
    python benchmarks/arena.py -t child -w remote photos
    python benchmarks/arena.py --journal arena.json   # the same command resumes a cut-off run

A score is the pick's epoch time over the best epoch time of the same run: 1.00 is the best.
"""

from __future__ import annotations

import argparse
import re
import statistics
import time
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import judge
import psutil
from journal import Journal
from tuners import TUNERS, Settings
from workloads import BATCH_WORKLOADS, WORKLOADS

MIB = 2**20
ALL = {**WORKLOADS, **BATCH_WORKLOADS}
OURS = ("child", "here")


class Pick(NamedTuple):
    tuner: str
    settings: Settings
    seconds: float
    claims: dict[str, Any]


class Entry(NamedTuple):
    """A pick, and what the judge measured of it."""

    tuner: str
    settings: Settings
    seconds: float
    claims: dict[str, Any]
    is_repeat: bool
    score: float
    epochs: list[float]
    memory: list[int]
    speed_error: float | None

    @property
    def memory_holds(self) -> bool:
        measured = statistics.median(self.memory)
        return abs(self.claims["memory"] - measured) <= max(0.2 * measured, 50 * MIB)


def pick(tuner: str, name: str) -> Pick:
    loader, step = ALL[name]()
    knobs = {"batch_size": "auto"} if name in BATCH_WORKLOADS else {}
    start = time.perf_counter()
    settings = TUNERS[tuner](loader, step, **knobs)
    return Pick(tuner, settings, time.perf_counter() - start, settings.pop("claims", {}))


def contest(name: str, tuners: list[str], rounds: int, repeats: int) -> list[Entry]:
    workload = ALL[name]
    tuners = [tuner for tuner in tuners if name in WORKLOADS or tuner in OURS]
    ours = [tuner for tuner in tuners if tuner in OURS and name in WORKLOADS]
    again = [judge.in_child(pick, tuner, name) for tuner in islice(cycle(ours), repeats)]
    picks = [judge.in_child(pick, tuner, name) for tuner in tuners]
    contenders = judge.BEST_KNOWN[name] + [one.settings for one in (*picks, *again)]
    epochs = judge.compare(workload, contenders, rounds)
    best = min(map(statistics.median, map(epochs, contenders)))
    memory: dict[str, list[int]] = defaultdict(list)

    def judged(one: Pick, is_repeat: bool) -> Entry:
        times, held = epochs(one.settings), memory[brief(one.settings)]
        while one.tuner in OURS and not is_repeat and len(held) < (rounds if rounds > 2 else 1):
            held.append(judge.epoch_memory(workload, one.settings))
        error = (
            judge.speed_error(workload, one.claims["speed"], times) if one.tuner in OURS else None
        )
        return Entry(*one, is_repeat, statistics.median(times) / best, times, held, error)

    return [judged(one, False) for one in picks] + [judged(one, True) for one in again]


def processor() -> str:
    """Kept with each workload, since a virtual machine may resume a run on other hardware."""
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else "an unnamed processor"


def brief(settings: Settings) -> str:
    return " ".join(f"{knob}={value}" for knob, value in settings.items() if value)


def claims_line(one: Entry) -> str:
    epoch, measured = statistics.median(one.epochs), statistics.median(one.memory)
    spread = f"{epoch / max(one.epochs) - 1:+.0%} to {epoch / min(one.epochs) - 1:+.0%}"
    text = f"speed {one.speed_error:+.0%} (judged epochs {spread}),"
    text += f" memory {one.claims['memory'] / MIB:.0f}/{measured / MIB:.0f} MiB"
    text += f" ({min(one.memory) / MIB:.0f} to {max(one.memory) / MIB:.0f}), {one.claims['bound']}"
    return text + (", called busy" if "busy-machine" in one.claims["findings"] else "")


def print_contest(name: str, entries: list[Entry]) -> None:
    repeats = []
    for one in entries:
        if one.is_repeat:
            workers = one.settings["num_workers"]
            repeats.append(f"{one.score:.2f} ({workers}, {one.speed_error:+.0%})")
            continue
        print(f"{name:13} {one.tuner:13} {one.score:5.2f} {one.seconds:5.1f} s", end="  ")
        print(brief(one.settings))
        if one.tuner in OURS:
            print(f"{'':42} {claims_line(one)}")
    if repeats:
        print(f"{name:13} repeats   score (workers, speed):", *repeats, sep="  ")


def print_summary(contests: dict[str, list[Entry]]) -> None:
    by_tuner: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entries in contests.items():
        for one in entries:
            if name in WORKLOADS and not one.is_repeat:
                by_tuner[one.tuner][name] = one
    print("\nWithout the workloads whose batch size is searched:")
    print(
        "tuner         geomean  worst tuning s workers  speed error median/worst  memory  verdict"
    )
    for tuner, by_name in by_tuner.items():
        row = list(by_name.values())
        scores = [one.score for one in row]
        line = f"{tuner:13} {statistics.geometric_mean(scores):7.3f} {max(scores):6.2f}"
        line += f" {sum(one.seconds for one in row):8.0f}"
        line += f" {sum(one.settings['num_workers'] for one in row):7}"
        if errors := [abs(one.speed_error) for one in row if one.speed_error is not None]:
            right = sum(one.claims["bound"] == judge.BOUNDS[name] for name, one in by_name.items())
            line += f" {statistics.median(errors):18.1%} {max(errors):6.1%}"
            line += f" {sum(one.memory_holds for one in row):4}/{len(row)} {right:5}/{len(row)}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-t", "--tuners", nargs="+", choices=TUNERS, default=list(TUNERS))
    parser.add_argument("-w", "--workloads", nargs="+", choices=ALL, default=list(ALL))
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3, help="more tunings of ours, to judge")
    parser.add_argument("--journal", type=Path, help="keep finished workloads here, and skip them")
    parser.add_argument(
        "--quick", action="store_true", help="ours alone, two rounds, ten workloads"
    )
    if parser.parse_args().quick:
        parser.set_defaults(tuners=["child"], repeats=0, rounds=2, workloads=list(WORKLOADS))
    options = parser.parse_args()

    terms = {"tuners": options.tuners, "rounds": options.rounds, "repeats": options.repeats}
    try:
        journal = Journal(options.journal, terms)
    except ValueError as error:
        parser.error(str(error))
    contests = {}
    for name in options.workloads:
        if name not in journal.finished:
            psutil.cpu_times_percent()
            entries = [one._asdict() for one in contest(name, **terms)]
            steal = psutil.cpu_times_percent().steal
            journal.add(name, {"entries": entries, "steal": steal, "processor": processor()})
        saved = journal.finished[name]
        contests[name] = [Entry(**fields) for fields in saved["entries"]]
        print_contest(name, contests[name])
        withheld = f"the host withheld {saved['steal']:.1f}% of the CPU time"
        print(f"{name:13} on {saved['processor']}; {withheld}", flush=True)
    print_summary(contests)


if __name__ == "__main__":
    main()
