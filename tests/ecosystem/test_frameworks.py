"""Lightning and the Transformers Trainer, which rebuild loaders and own the step."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import autotune
from kit import ROOT, cli, free_port, python, torchrun, write

LIGHTNING, TRAINER = (
    Path(__file__).with_name(f"{name}_job.py") for name in ("lightning", "trainer")
)


@pytest.fixture
def outcomes(tmp_path):
    def run(launch, *arguments):
        print(launch(*arguments, cwd=tmp_path).stdout)
        files = sorted(tmp_path.glob("[01].json"))
        return [(json.loads(file.read_text()), file.unlink())[0] for file in files]

    return run


@pytest.mark.parametrize("devices", [1, 2])
def test_lightning(outcomes, devices, tmp_path):
    plain = outcomes(python, LIGHTNING, "plain", devices)
    with_workers = [{**rank, "workers": True} for rank in plain]
    assert len(plain) == devices and plain != with_workers
    for epoch in range(2):
        assert sorted(i for rank in plain for i in rank["seen"][epoch]) == list(range(800))
    assert outcomes(python, LIGHTNING, "adaptive", devices) == with_workers
    assert outcomes(cli, "run", "-o", "loader.json", LIGHTNING, "plain", devices) == with_workers
    assert autotune.load(tmp_path / "loader.json").tuned_for.dataset == "Telling"


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_dropout_validation_and_a_resume_end_with_the_same_weights(framework, tmp_path):
    def last_line(launch, *arguments):
        return launch(*arguments, cwd=tmp_path).stdout.splitlines()[-1].split()

    job = (Path(__file__).with_name("resuming_job.py"), framework)
    weights, _ = last_line(python, *job, "fixed", 0)
    assert last_line(cli, "run", *job, "fixed", 0.01) == [weights, "True"]
    augmented, _ = last_line(cli, "run", *job, "random", 0)
    assert last_line(cli, "run", *job, "random", 0.01) == [augmented, "True"] != [weights, "True"]


def test_trainer(outcomes, tmp_path):
    [plain] = outcomes(python, TRAINER, "plain")
    with_workers = [{**plain, "workers": True}]
    assert not plain["workers"] and outcomes(python, TRAINER, "adaptive") == with_workers
    assert outcomes(cli, "run", "-o", "loader.json", TRAINER, "plain") == with_workers
    assert outcomes(cli, "run", "--config", "loader.json", TRAINER, "plain") == with_workers
    flags = cli("export", tmp_path / "loader.json", "--format", "hf").stdout.split()
    assert outcomes(python, TRAINER, "plain", *flags) == with_workers


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightnings_logger_gets_the_metrics(package, tmp_path):
    script = f"""
        import torch, autotune, kit, {package} as pl
        from autotune.integrations.lightning import LoaderMetrics

        class Model(pl.LightningModule):
            def training_step(self, batch):
                self.log_dict({{"own": autotune.metrics(loader)["loader/waiting"]}})
                return self.layer(batch[0]).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.0)

        model, loader = Model(), kit.adaptive(kit.slow_loader())
        model.layer = torch.nn.Linear(4, 1)
        pl.Trainer(
            max_steps=30, accumulate_grad_batches=2, log_every_n_steps=10, accelerator="cpu",
            logger=pl.loggers.CSVLogger("."), callbacks=[LoaderMetrics()],
        ).fit(model, loader)
    """
    python(write(tmp_path / "job.py", script), cwd=tmp_path)
    [log] = tmp_path.rglob("metrics.csv")
    rows = list(csv.DictReader(log.read_text().splitlines()))
    ours = [row for row in rows if row["loader/workers"]]
    assert [r["step"] for r in ours] == [r["step"] for r in rows if r["own"]] == ["9", "19", "29"]
    assert float(ours[-1]["loader/workers"]) > 0 < float(ours[-1]["loader/samples_per_second"])


def test_the_trainers_log_gets_the_metrics(tmp_path):
    output = python(TRAINER, "adaptive", "--logging_steps", 20, cwd=tmp_path).stdout
    logs = [line for line in output.splitlines() if "'loss'" in line]
    assert len(logs) == 5 and all("'loader/waiting'" in line for line in logs)


@pytest.mark.parametrize("kind", ["accelerate", "fabric", "fsdp"])
def test_a_prepared_job_is_tuned_and_ends_with_its_twins_weights(kind):
    job = ROOT / "tests" / "integration" / "parallel_job.py"
    assert python(*torchrun(), job, kind).stdout.count("is the same") == 2


def test_the_ranks_of_a_node_are_counted_under_lightnings_own_launcher(tmp_path):
    (tmp_path / "job.py").write_text(
        "from lightning.fabric import Fabric\n"
        "from autotune.machine.limits import read_limits\n"
        "fabric = Fabric(accelerator='cpu', strategy='ddp', devices=2, num_nodes=2)\n"
        "fabric.launch()\n"
        "open(f'{fabric.global_rank}.txt', 'w').write(str(read_limits().ranks))\n"
        "fabric.barrier()\n"
    )
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: python("job.py", cwd=tmp_path, NODE_RANK=node, **address), "01"))
    assert [file.read_text() for file in tmp_path.glob("*.txt")] == ["2"] * 4


@pytest.mark.parametrize("way", ["apply", "adaptive"])
def test_accelerates_loaders_keep_the_knobs(way, tmp_path):
    script = f"""
        import os, accelerate, autotune, kit
        from accelerate import skip_first_batches
        from torch.utils.data import DataLoader

        loader = DataLoader(kit.Rows(32, lambda index: (index, os.getpid())), 4, num_workers=1)
        if {way!r} == "apply":
            loader = autotune.LoaderConfig(reuse_workers=True).apply(loader)
        else:
            space = dict(num_workers=1, prefetch_factor=2, reuse_workers=True)
            loader = autotune.adaptive(loader, space=space)
        prepared = accelerate.Accelerator(cpu=True).prepare(loader)
        passes = [list(one) for one in (prepared, skip_first_batches(prepared, 3), prepared)]
        print([[int(rows[0]) for rows, _ in one] for one in passes])
        print(len({{int(pids[0]) for one in passes for _, pids in one}}))
    """
    lines = python(write(tmp_path / "job.py", script), cwd=tmp_path).stdout.splitlines()
    whole = list(range(0, 32, 4))
    assert lines == [str([whole, whole[3:], whole]), "1"]
