"""Several ranks, over gloo on loopback."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autotune.config import config_of
from autotune.machine.limits import usable_cores
from autotune.report.text import plain_text
from autotune.result import load_run
from kit import ROOT, free_port, message, python, slow_loader, torchrun, tune

pytestmark = pytest.mark.programs
JOB = ROOT / "tests" / "integration" / "ranked_job.py"
FSDP = pytest.mark.skipif(torch.__version__ < (2, 7), reason="FSDP2 does not run on the CPU")


@pytest.fixture
def job(tmp_path):
    def run(case, **variables):
        port = free_port()

        def rank(number):
            return python(JOB, case, port, cwd=tmp_path, RANK=str(number), **variables)

        if variables:
            with ThreadPoolExecutor() as pool:
                assert "autotune" not in list(pool.map(rank, (0, 1)))[1].stderr
        else:
            python(JOB, case, port, cwd=tmp_path)
        first, second = (json.loads((tmp_path / f"{r}.json").read_text()) for r in (0, 1))
        assert first == second or case == "alone"
        assert not (tmp_path / "config-1.json").exists()
        return first

    return run


def test_two_ranks_on_one_node_without_a_launcher(job, tmp_path):
    outcome = job("plain")
    assert (outcome["num_workers"], outcome["tuned_for"]["ranks"]) == (2, 2)
    assert outcome["tuned_for"]["cores"] == usable_cores(1)[0] / 2
    assert "per process" in outcome["report"] and (tmp_path / "config-0.json").exists()


def test_two_nodes_where_the_slow_rank_sets_the_score(job):
    outcome = job("slow", LOCAL_WORLD_SIZE="1")
    assert outcome["tuned_for"]["ranks"] == 1
    assert outcome["samples_per_second"] < 1.1 * 2 / 0.015


def test_a_loader_that_fails_on_one_rank_fails_on_all(job):
    outcome = job("failing-loader", LOCAL_WORLD_SIZE="2")
    assert outcome["num_workers"] == 0 and "no credentials" in outcome["report"]


def test_a_step_that_fails_on_one_rank_is_an_error_on_all(job):
    assert "bad label" in job("failing-step")["error"]


def test_a_call_on_one_rank_only_is_an_error(job):
    assert "1 of 2 ranks did not call" in job("alone")["error"]


def test_ranks_per_node_runs_that_many_loaders_at_once(run_step, tmp_path):
    log = tmp_path / "log"

    def collate(samples):
        with log.open("a") as file:
            print(os.getppid(), file=file)
        return len(samples)

    loader = slow_loader(collate_fn=collate, num_workers=1)
    result = tune(loader, space={"num_workers": 1}, ranks_per_node=2, run_step=run_step)
    parents = log.read_text().split()
    assert any(a == c != b for a, b, c in zip(parents, parents[1:], parents[2:], strict=False))
    assert result.config.tuned_for.ranks == 2 and "per process" in str(result)


@pytest.mark.parametrize(
    "kind",
    ["static-graph static-graph-later", "ddp-later power-sgd", pytest.param("fsdp", marks=FSDP)],
)
def test_a_parallel_job_that_runs_out_of_memory_ends_with_its_twins_weights(kind):
    printed = python(*torchrun(), JOB.with_name("parallel_job.py"), *kind.split()).stdout
    assert printed.count("is the same") == 2 * len(kind.split())


@pytest.mark.parametrize("how", ["tune", "run"])
def test_two_nodes_of_two_ranks(how, tmp_path):
    start = [*torchrun(), "--nnodes", 2]
    under = ["-m", "autotune", "run", "--record", "run.json", "--", sys.executable] * (how == "run")

    def node(number):
        job = JOB.with_name("node_job.py")
        return python(*under, *start, "--node-rank", number, job, how, cwd=tmp_path)

    with ThreadPoolExecutor() as pool:
        _, second = pool.map(node, (0, 1))
    run, cores = load_run(tmp_path / "run.json"), usable_cores(1)[0]
    assert [(one.rank, one.cores) for one in run.ranks] == list(
        enumerate([cores / 2] * 2 + [0.5] * 2)
    )
    assert len({one.node for one in run.ranks}) == run.limits.ranks == 2
    assert re.findall(r"rank (\d)", message(run, "slow-rank")) == ["3"]
    assert run.ranks[3].settings.num_workers and "rank 2 has" in " ".join(plain_text(run).split())
    assert config_of(run).num_workers == max(one.settings.num_workers for one in run.ranks)
    assert how == "tune" or "from the node of rank 0" in second.stderr
