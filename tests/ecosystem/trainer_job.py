"""python trainer_job.py plain|adaptive [FLAGS]: writes the final weights to 0.json."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from torch.utils.data import get_worker_info

from kit import Slow


class Rows(Slow):
    def __getitem__(self, index):
        return {"x": super().__getitem__(index)[0], "in_worker": get_worker_info() is not None}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def forward(self, x, in_worker):
        self.workers = bool(in_worker[0])
        return {"loss": self.layer(x / 1000).square().mean()}


if __name__ == "__main__":
    transformers.set_seed(0)
    flags = "--output_dir out --num_train_epochs 2 --gradient_accumulation_steps 2 --use_cpu"
    flags += " --save_strategy no --report_to none --disable_tqdm True"
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    [arguments] = parser.parse_args_into_dataclasses(flags.split() + sys.argv[2:])
    model = Model()
    trainer = transformers.Trainer(model, arguments, train_dataset=Rows(800))
    if sys.argv[1] == "adaptive":
        from autotune.integrations.transformers import adaptive_trainer

        adaptive_trainer(trainer)
    start = time.perf_counter()
    trainer.train()
    print(f"trained in {time.perf_counter() - start:.1f} s")
    outcome = {"weights": model.layer[1].weight.tolist(), "workers": model.workers}
    Path("0.json").write_text(json.dumps(outcome))
