"""The manual's samples run."""

import re
import shlex
import sys

import pytest
import torch
from test_export import invoke

import autotune
from autotune.schema.arguments import parse_space
from kit import FIXTURES, ROOT, cli, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DATA = """
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    dataset = TensorDataset(torch.rand(640, 4), torch.rand(640, 1))
    loader = DataLoader(dataset, 8, shuffle=True)
"""
TRAIN = """
    from data import loader

    def make_step():
        return lambda batch: batch[0].sum()

    if __name__ == "__main__":
        list(map(make_step(), loader))
"""


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.programs
@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text()], ids=lambda p: p.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {"autotune": autotune, "step": len, "loss_fn": torch.nn.MSELoss()}
    exec(write(tmp_path / "data.py", DATA).read_text(), names)
    write(tmp_path / "train.py", TRAIN)
    names["model"] = torch.nn.Linear(4, 1)
    names["optimizer"] = torch.optim.SGD(names["model"].parameters())
    autotune.LoaderConfig(num_workers=0).save("loader.json")
    for name in ("run.json", "old.json"):
        write(tmp_path / name, (FIXTURES / "run-v1-step.json").read_text())

    for code in samples(page, "python"):
        if "trainer" not in code:  # tests/ecosystem runs those lines
            exec(code, names)
            assert len(next(iter(names["loader"]))) == 2
    for text in samples(page, "toml"):
        assert parse_space(write(tmp_path / "space.toml", text)) != autotune.SearchSpace()
    for text in samples(page, "json"):
        assert autotune.load(write(tmp_path / "sample.json", text)).tuned_for
    for line in "".join(samples(page, "sh")).splitlines():
        command, *arguments = shlex.split(line.replace("-- python", f"-- {sys.executable}"), True)
        if command == "autotune":
            assert cli(*arguments).stderr if arguments[0] == "run" else invoke(*arguments)
    for module in ("data", "train"):
        sys.modules.pop(module, None)
