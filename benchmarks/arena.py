"""Score tuners by whole epochs of a plain DataLoader, beside the best settings known.

    python benchmarks/arena.py                        # every tuner on every workload
    python benchmarks/arena.py -t child -w remote photos

A score is the pick's epoch time over the best epoch time of the same run: 1.00 is the best.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from itertools import cycle, islice
from typing import Any, NamedTuple

import judge
from tuners import TUNERS, Settings
from workloads import BATCH_WORKLOADS, WORKLOADS

MIB = 2**20
ALL = {**WORKLOADS, **BATCH_WORKLOADS}
OURS = ("child", "here")


class Pick(NamedTuple):
    settings: Settings
    seconds: float
    claims: dict[str, Any]


class Checked(NamedTuple):
    speed_error: float
    memory_holds: bool
    bound_is_right: bool


def pick(tuner: str, name: str) -> Pick:
    loader, step = ALL[name]()
    knobs = {"batch_size": "auto"} if name in BATCH_WORKLOADS else {}
    start = time.perf_counter()
    settings = TUNERS[tuner](loader, step, **knobs)
    return Pick(settings, time.perf_counter() - start, settings.pop("claims", {}))


def speed_error(name: str, one: Pick, epochs: list[float]) -> float:
    return one.claims["speed"] * statistics.median(epochs) / judge.epoch_samples(ALL[name]) - 1


def check(name: str, one: Pick, epochs: list[float], memory: list[int]) -> tuple[Checked, str]:
    epoch, speed = statistics.median(epochs), speed_error(name, one, epochs)
    forecast, measured = one.claims["memory"], statistics.median(memory)
    holds = abs(forecast - measured) <= max(0.2 * measured, 50 * MIB)
    bound = one.claims["bound"]
    spread = f"{epoch / max(epochs) - 1:+.0%} to {epoch / min(epochs) - 1:+.0%}"
    text = f"speed {speed:+.0%} (judged epochs {spread}),"
    text += f" memory {forecast / MIB:.0f}/{measured / MIB:.0f} MiB"
    text += f" ({min(memory) / MIB:.0f} to {max(memory) / MIB:.0f}), {bound}"
    text += ", called busy" if "busy-machine" in one.claims["findings"] else ""
    return Checked(abs(speed), holds, bound == judge.BOUNDS.get(name)), text


def brief(settings: Settings) -> str:
    return " ".join(f"{knob}={value}" for knob, value in settings.items() if value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-t", "--tuners", nargs="+", choices=TUNERS, default=list(TUNERS))
    parser.add_argument("-w", "--workloads", nargs="+", choices=ALL, default=list(ALL))
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3, help="more tunings of ours, to judge")
    options = parser.parse_args()

    rows: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
    checks: dict[str, list[Checked]] = defaultdict(list)
    for name in options.workloads:
        tuners = [tuner for tuner in options.tuners if name in WORKLOADS or tuner in OURS]
        ours = [tuner for tuner in tuners if tuner in OURS and name in WORKLOADS]
        again = [judge.in_child(pick, t, name) for t in islice(cycle(ours), options.repeats)]
        picks = {tuner: judge.in_child(pick, tuner, name) for tuner in tuners}
        contenders = judge.BEST_KNOWN[name] + [one.settings for one in (*picks.values(), *again)]
        epochs = judge.compare(ALL[name], contenders, options.rounds)
        best = min(map(statistics.median, map(epochs, contenders)))
        memory: dict[str, list[int]] = defaultdict(list)
        for tuner, one in picks.items():
            score = statistics.median(epochs(one.settings)) / best
            print(f"{name:13} {tuner:9} {score:5.2f} {one.seconds:5.1f} s  {brief(one.settings)}")
            if one.claims:
                held = memory[brief(one.settings)]
                while len(held) < options.rounds:
                    held.append(judge.epoch_memory(ALL[name], one.settings))
                checked, text = check(name, one, epochs(one.settings), held)
                print(f"{'':38} {text}", flush=True)
                checks[tuner] += [checked] if name in WORKLOADS else []
            if name in WORKLOADS:
                rows[tuner].append((score, one.seconds, one.settings["num_workers"]))
        if again:
            scores = [
                f"{statistics.median(epochs(one.settings)) / best:.2f}"
                f" ({one.settings['num_workers']},"
                f" {speed_error(name, one, epochs(one.settings)):+.0%})"
                for one in again
            ]
            print(f"{name:13} repeats   score (workers, speed):", *scores, sep="  ", flush=True)

    print("\nWithout the workloads whose batch size is searched:")
    print("tuner     geomean  worst tuning s workers  speed error median/worst  memory  verdict")
    for tuner, row in rows.items():
        scores, seconds, workers = zip(*row, strict=True)
        mean = statistics.geometric_mean(scores)
        line = f"{tuner:9} {mean:7.3f} {max(scores):6.2f} {sum(seconds):8.0f} {sum(workers):7}"
        if checks[tuner]:
            errors, memory, bounds = zip(*checks[tuner], strict=True)
            line += f" {statistics.median(errors):18.1%} {max(errors):6.1%}"
            line += f" {sum(memory):4}/{len(row)} {sum(bounds):5}/{len(row)}"
        print(line)


if __name__ == "__main__":
    main()
