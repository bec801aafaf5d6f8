"""Five tunings of each workload, each pick judged; then one beside a process that burns a core.

python benchmarks/repeats.py [WORKLOAD ...]
"""

from __future__ import annotations

import multiprocessing
import sys
import time
import warnings

import judge
from arena import pick
from workloads import WORKLOADS


def burn_half_the_time() -> None:
    while True:
        end = time.monotonic() + 2
        while time.monotonic() < end:
            pass
        time.sleep(2)


def main() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name in sys.argv[1:] or WORKLOADS:
        picks = [pick(tuner, name) for tuner in ("child", "here", "child", "here", "child")]
        contenders = judge.BEST_KNOWN[name] + [one.settings for one in picks]
        epoch = judge.compare(WORKLOADS[name], contenders, rounds=3)
        best = min(map(epoch, contenders))
        scores = [f"{epoch(p.settings) / best:.2f} ({p.settings['num_workers']})" for p in picks]
        busy = sum("busy-machine" in one.claims["findings"] for one in picks)
        print(f"{name:13} score (workers): {'  '.join(scores)}  called busy: {busy}", flush=True)

    burner = multiprocessing.get_context("fork").Process(target=burn_half_the_time, daemon=True)
    burner.start()
    findings = pick("child", "photos").claims["findings"]
    burner.kill()
    print("With a core burning half the time, reported as busy:", "busy-machine" in findings)


if __name__ == "__main__":
    main()
