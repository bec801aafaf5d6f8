"""`autotune run --config` with another batch size."""

import pytest

from autotune import LoaderConfig
from autotune.config import save_configs
from autotune.schema.records import Fingerprint
from kit import cli, write

pytestmark = pytest.mark.programs

SCRIPT = """
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    data = range(100)
    for loader in ({loaders}):
        print(len(loader), loader.batch_size, [len(batch) for batch in loader][:4])
"""


def run(tmp_path, loaders, *flags):
    write(tmp_path / "job.py", SCRIPT.format(loaders=loaders))
    return cli("run", *flags, "--config", "loader.json", "job.py", cwd=tmp_path)


def test_the_training_loader_is_resized_and_the_user_is_warned(tmp_path):
    def tuned_for(size):
        return Fingerprint(batch_size=size, dataset="range", dataset_length=100, transforms=())

    train = LoaderConfig(batch_size=32, tuned_for=tuned_for(32))
    held_out = LoaderConfig(num_workers=0, tuned_for=tuned_for(10))
    save_configs(tmp_path / "loader.json", {"train": train, "eval": held_out})
    done = run(tmp_path, "DataLoader(data, 10, shuffle=True), DataLoader(data, 10)", "--observe")
    assert done.stdout == "4 32 [32, 32, 32, 4]\n10 10 [10, 10, 10, 10]\n"
    assert done.stderr.count("learning-rate: the batch size of range is 32, not 10") == 1
    assert "4 batches in 1 pass" in done.stderr and "another job" not in done.stderr


def test_a_stock_batch_sampler_is_resized_and_any_other_is_said_not_to_be(tmp_path):
    LoaderConfig(batch_size=32).save(tmp_path / "loader.json")
    stock = "DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 10, True))"
    done = run(tmp_path, f"{stock}, DataLoader(data, batch_sampler=[[0], [1, 2]])")
    assert done.stdout == "3 None [32, 32, 32]\n2 None [1, 2]\n"
    assert "learning rate" in done.stderr and "batch_size=32 is not applied" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ("run", "--config", "loader.json", "job.py"),
        ("tune", "job.py:loader", "--memory-limit", "8"),
    ],
)
def test_a_bad_argument_is_refused_before_the_script_starts(tmp_path, command):
    write(tmp_path / "job.py", "open('started', 'w')")
    LoaderConfig(sample_cache=True, sample_cache_dir="job.py").save(tmp_path / "loader.json")
    cli(*command, cwd=tmp_path, code=2)
    assert not (tmp_path / "started").exists()


def test_a_loader_that_is_built_for_each_pass_keeps_its_workers(tmp_path):
    script = """
        import os, kit

        def pid(index):
            return os.getpid()

        passes = [list(kit.DataLoader(kit.Rows(4, pid), 4, num_workers=1)) for _ in range(3)]
        print(len({int(batch[0]) for (batch,) in passes}))
    """
    write(tmp_path / "job.py", script)
    LoaderConfig(reuse_workers=True).save(tmp_path / "loader.json")
    assert cli("run", "--config", "loader.json", "job.py", cwd=tmp_path).stdout == "1\n"
