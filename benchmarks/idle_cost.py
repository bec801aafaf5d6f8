"""What `autotune run --space fast` costs a one-minute program that has nothing to gain.

python benchmarks/idle_cost.py [ROUNDS]
"""

import statistics
import subprocess
import sys
import time

PROGRAM = """
import time, torch
data = torch.utils.data.TensorDataset(torch.rand(9600, 64))
for epoch in range(4):
    for batch in torch.utils.data.DataLoader(data, 32, shuffle=True):
        time.sleep(0.05)
"""


def seconds(*before: str) -> float:
    start = time.perf_counter()
    subprocess.run([*before, sys.executable, "-c", PROGRAM], check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    under = (sys.executable, "-m", "autotune", "run", "--space", "fast", "--")
    rounds = [(seconds(), seconds(*under)) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
    plain, tuned = map(statistics.median, zip(*rounds, strict=True))
    print(f"{plain:.1f} s plain, {tuned:.1f} s under it: {tuned / plain - 1:+.1%}")
