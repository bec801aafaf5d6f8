"""python resuming_job.py lightning|trainer fixed|random SECONDS: prints a hash of the weights.

It trains with dropout and validation in mid-epoch, stops, and resumes from its checkpoint.
"""

import hashlib
import sys
import tempfile
import time

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

FRAMEWORK, AUGMENTS, SECONDS = sys.argv[1], sys.argv[2] == "random", float(sys.argv[3])
in_workers = set()


class Rows(Dataset):
    def __init__(self, length):
        self.values = torch.linspace(0, 1, 4 * length).view(-1, 4)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        time.sleep(SECONDS)
        x = self.values[index] + (torch.rand(4) if AUGMENTS else 0)
        return {"x": x, "labels": x.sum(), "in_worker": get_worker_info() is not None}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )

    def forward(self, x, labels, in_worker):
        in_workers.add(bool(in_worker[0]))
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


def with_lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)

        def validation_step(self, batch):
            self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0, workers=True, verbose=False)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    for steps, checkpoint in ((70, None), (130, f"{folder}/last.ckpt")):
        module = Module()
        trainer = lightning.Trainer(
            max_steps=steps, accelerator="cpu", val_check_interval=20, **quiet
        )
        loaders = DataLoader(Rows(200), 4, shuffle=True), DataLoader(Rows(24), 4)
        trainer.fit(module, *loaders, ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{folder}/last.ckpt")
    return module


def with_trainer(folder):
    import transformers

    for steps, resumes in ((70, False), (130, True)):
        transformers.set_seed(0)
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            eval_strategy="steps",
            eval_steps=20,
            save_steps=70,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        data = {"train_dataset": Rows(200), "eval_dataset": Rows(24)}
        trainer = transformers.Trainer(Net(), arguments, **data)
        trainer.train(resume_from_checkpoint=resumes)
    return trainer.model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = {"lightning": with_lightning, "trainer": with_trainer}[FRAMEWORK](folder)
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    print(hashlib.sha256(weights.numpy()).hexdigest(), True in in_workers)
