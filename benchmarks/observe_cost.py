"""What `autotune run --observe` costs: once for a program, and for each batch.

python benchmarks/observe_cost.py [ROUNDS]
"""

import statistics
import subprocess
import sys
import time

# Batches that cost next to nothing, so that the observer's own time stands out. The program times
# itself, since importing torch varies by more than all that is measured here.
PROGRAM = """
import time
started = time.time()
import torch
began = time.perf_counter()
loader = torch.utils.data.DataLoader(range(200_000), batch_size=None, collate_fn=int)
batches = iter(loader)
next(batches)
ready = time.perf_counter()
count = sum(1 for _ in batches)
print(ready - began, (time.perf_counter() - ready) / count, time.time() - started)
"""
STEP_SECONDS, PROGRAM_SECONDS = 0.005, 120


def costs(*before: str) -> tuple[float, float]:
    """Seconds outside the program's own code or in its first batch, and in each other batch."""
    start = time.time()
    done = subprocess.run([*before, sys.executable, "-c", PROGRAM], check=True, capture_output=True)
    first, each, inside = map(float, done.stdout.split())
    return time.time() - start - inside + first, each


if __name__ == "__main__":
    under = (sys.executable, "-m", "autotune", "run", "--observe", "--")
    rounds = [(costs(), costs(*under)) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5)]
    once, each = (statistics.median(seen[k] - plain[k] for plain, seen in rounds) for k in (0, 1))
    share = once / PROGRAM_SECONDS + each / STEP_SECONDS
    print(
        f"{once:.2f} s once, and {each * 1e6:.1f} us a batch: {share:.2%} of a program of"
        f" {PROGRAM_SECONDS} s with a step of {STEP_SECONDS * 1000:g} ms"
    )
