"""On real hardware: `make test-gpu`."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import autotune
from autotune.machine.device import open_device
from kit import FEW, Slow, Training, codes, slow_loader, tune

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def test_training_after_tuning_is_bit_identical():
    def losses(tuned):
        training, loader = Training("cuda"), slow_loader(pin_memory=True)
        if tuned:
            result = tune(loader, training.step)
            assert {trial.settings.pin_memory for trial in result.trials} == {False, True}
            assert all(trial.state == "ok" for trial in result.trials)
        return [training.step(batch).item() for batch in itertools.islice(loader, 8)]

    assert losses(tuned=True) == losses(tuned=False)


def test_device_time_is_told_from_host_time():
    result = tune(slow_loader(), lambda batch: torch.cuda._sleep(50_000_000))
    timing = result.trials[-1].timing
    assert timing.device > 5 * timing.step


def test_out_of_memory_is_a_result():
    each = torch.cuda.mem_get_info()[0] // 100

    def step(batch):
        torch.empty(each * len(batch[1]), dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(50_000_000)

    result = tune(DataLoader(Slow(50_000, 0), 8), step, space={**FEW, "batch_size": "auto"})
    assert result.config.batch_size <= 64 and "out-of-memory" in codes(result)


def test_a_dataset_on_the_device_stays_in_the_caller():
    result = tune(DataLoader(TensorDataset(torch.rand(4000, 4, device="cuda")), 8))
    assert result.config.num_workers == 0 and "caller-only" in codes(result)
    assert next(iter(result.loader))[0].is_cuda


def test_nvml_finds_the_card():
    with open_device("cuda").card_reader() as read_card:
        assert read_card().total_bytes >= 0.9 * torch.cuda.mem_get_info()[1]


def test_adaptive_gives_every_sample_once():
    training, loader = Training("cuda"), autotune.adaptive(slow_loader())
    seen = [(training.step(batch), batch[1])[1] for batch in loader]
    assert sorted(torch.cat(seen).tolist()) == list(range(2000))


def test_a_loader_that_moves_its_batches_gets_workers():
    class Moving(DataLoader):
        def __iter__(self):
            return ([tensor.cuda() for tensor in batch] for batch in super().__iter__())

    assert tune(Moving(Slow(), 8), Training("cuda").step).config.num_workers == 2


def test_a_dataset_in_pinned_memory_stays_in_the_caller():
    result = tune(DataLoader(TensorDataset(torch.rand(4000, 4).pin_memory()), 8))
    assert result.config.num_workers == 0 and "caller-only" in codes(result)


def test_a_captured_graph_is_refused():
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
    with pytest.raises(autotune.TuneError, match="step_time"):
        tune(slow_loader(), lambda batch: graph.replay())
    assert counter.item() == 0
