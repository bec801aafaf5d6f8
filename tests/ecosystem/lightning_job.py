"""python lightning_job.py plain|adaptive DEVICES: writes what each rank saw to RANK.json."""

import json
import sys
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, get_worker_info

from kit import Slow


class Telling(Slow):
    def __getitem__(self, index):
        return *super().__getitem__(index), get_worker_info() is not None


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(4, 1), [[], []]

    def training_step(self, batch):
        self.seen[self.current_epoch] += batch[1].tolist()
        self.workers = bool(batch[2][0])
        return self.layer(batch[0] / 1000).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    lightning.seed_everything(0)
    model, loader = Model(), DataLoader(Telling(800), 8, shuffle=True)
    if sys.argv[1] == "adaptive":
        import autotune

        loader = autotune.adaptive(loader)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", devices=int(sys.argv[2]), **quiet)
    start = time.perf_counter()
    trainer.fit(model, loader, DataLoader(Slow(64), 8))
    print(f"trained in {time.perf_counter() - start:.1f} s")
    outcome = {"seen": model.seen, "weights": model.layer.weight.tolist(), "workers": model.workers}
    Path(f"{trainer.global_rank}.json").write_text(json.dumps(outcome))
