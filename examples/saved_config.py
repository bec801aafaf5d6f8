"""A job that reuses the config which image_folder.py saved.

python examples/saved_config.py [CONFIG [FOLDER]]
"""

import sys
import time

from image_folder import make_loader, make_step

import autotune

if __name__ == "__main__":
    config = autotune.load(sys.argv[1] if sys.argv[1:] else "loader.json")
    loader, step = config.apply(make_loader(*sys.argv[2:])), make_step()
    print(f"{config!r} was tuned to {config.samples_per_second} samples/s")
    for epoch in range(2):
        start = time.perf_counter()
        for batch in loader:
            step(batch)
        print(f"epoch {epoch}: {len(loader.dataset) / (time.perf_counter() - start):.0f} samples/s")
