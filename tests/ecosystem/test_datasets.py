"""The real data libraries."""

import io
import struct
import tarfile
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset

import autotune
from kit import FEW, ROOT, Slow, adaptive, codes, message, python, tune, write

TWO = {"num_workers": 2, "prefetch_factor": 2}
DATA_FAULTS = {"fork-unsafe", "duplicated-samples", "changed-samples", "trial-failed"}


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_torchvision_image_folder(tmp_path, version, run_step):
    from torchvision import datasets, transforms
    from torchvision.transforms import v2

    for number in range(64):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (96, 96, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / str(number % 2) / f"{number}.jpg")
    kinds = transforms if version == "v1" else v2
    last = transforms.ToTensor() if version == "v1" else v2.ToImage()
    pipeline = kinds.Compose([kinds.RandomResizedCrop(64), kinds.ColorJitter(0.3, hue=0.1), last])
    data = Subset(datasets.ImageFolder(tmp_path, pipeline), range(60))
    result = tune(DataLoader(data, 6, shuffle=True), space=TWO, run_step=run_step)
    assert next(iter(result.loader))[0].shape == (6, 3, 64, 64) and not codes(result) & DATA_FAULTS
    assert "ColorJitter" in str(result) and "ColorJitter" in result.config.tuned_for.transforms


def test_the_mnist_example(tmp_path):
    raw, count = tmp_path / "MNIST" / "raw", 2000
    raw.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, count * 784, dtype=np.uint8).tobytes()
    for part in ("train", "t10k"):
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + pixels)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(count)
        )
    output = python(ROOT / "examples" / "mnist.py", tmp_path).stdout
    assert "Normalize" in output and "An epoch after" in output


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "word": 2}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets_with_a_padding_collator(tokenizer, streaming, run_step):
    import datasets
    from transformers import DataCollatorWithPadding

    def encode(row):
        time.sleep(0.003 * streaming)
        return tokenizer(row["text"])

    rows = {"text": ["word " * (1 + i % 30) for i in range(200)], "label": list(range(200))}
    data = datasets.Dataset.from_dict(rows)
    data = data.to_iterable_dataset(num_shards=2) if streaming else data
    data = data.map(encode, remove_columns=["text"])
    loader = DataLoader(data, 8, collate_fn=DataCollatorWithPadding(tokenizer))
    result = tune(loader, space={"num_workers": [2, 4], "prefetch_factor": 2}, run_step=run_step)
    assert sorted(label for b in result.loader for label in b["labels"].tolist()) == rows["label"]
    assert not codes(result) & DATA_FAULTS and ("too-few-shards" in codes(result)) == streaming


@pytest.fixture
def shards(tmp_path):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(shard * 80, shard * 80 + 80):
                entry, content = tarfile.TarInfo(f"{number}.cls"), str(number).encode()
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return str(tmp_path / "{0..1}.tar")


def slowly(sample):
    time.sleep(0.005)
    return sample


@pytest.mark.parametrize("wrapped", [False, True])
def test_webdataset(shards, wrapped, run_step):
    import webdataset as wds

    data = (
        wds.WebDataset(shards, shardshuffle=False).decode().to_tuple("cls").map(slowly).batched(8)
    )
    loader = (wds.WebLoader if wrapped else DataLoader)(data, batch_size=None)
    result = tune(
        loader, space={"num_workers": [0, 1, 2, 4], "prefetch_factor": 2}, run_step=run_step
    )
    assert 2 in {trial.settings.num_workers for trial in result.trials if trial.timing}
    assert result.config.num_workers <= 2 and type(result.loader) is type(loader)
    assert sorted(label for b in result.loader for label in b[0].tolist()) == list(range(160))


def test_h5py_opened_on_the_first_read(tmp_path, run_step):
    import h5py

    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=np.arange(400 * 64).reshape(400, 64), compression="gzip")

    class Rows(Slow):
        file = None

        def __getitem__(self, index):
            self.file = self.file or h5py.File(tmp_path / "data.h5")
            return slowly(self.file["x"][index])

    data = Rows(400)
    result = tune(DataLoader(data, 8), run_step=run_step)
    assert result.config.num_workers == 2 and data.file is None
    assert torch.cat(list(result.loader)).flatten().tolist() == list(range(400 * 64))


def test_torch_geometric(run_step):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    edges = torch.tensor([[0, 1], [1, 0]])
    graphs = [Data(x=torch.rand(2 + i % 5, 3), edge_index=edges) for i in range(400)]
    loader = GraphLoader(graphs, 8, shuffle=True, follow_batch=["x"])
    result = tune(
        loader, lambda batch: batch.x_batch, space={**TWO, "batch_size": 16}, run_step=run_step
    )
    assert type(result.loader) is GraphLoader and next(iter(result.loader)).num_graphs == 16


def test_stateful_dataloader(run_step):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Slow(400), 8, shuffle=True)
    result = tune(loader, run_step=run_step)
    assert result.config.num_workers == 2 and "worker count" in message(result, "stateful-loader")
    for tuned in (result.loader, autotune.adaptive(loader)):
        batches = iter(tuned)
        next(batches)
        state, second = tuned.state_dict(), next(batches)
        tuned.load_state_dict(state)
        assert torch.equal(next(iter(tuned))[1], second[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_gets_the_general_knobs_and_resumes(workers, tmp_path):
    script = f"""
        import io, itertools, numpy as np, torch
        from PIL import Image
        from torchdata.stateful_dataloader import StatefulDataLoader

        def encoded(number):
            pixels = np.random.default_rng(number).integers(0, 256, (200, 200, 3), np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
            return file.getvalue()

        FILES = list(map(encoded, range(24)))

        class Rest:
            position = 0
            def state_dict(self): return {{"position": self.position}}
            def load_state_dict(self, state): self.position = state["position"]
            def __iter__(self): return self
            def __next__(self):
                if self.position == len(FILES):
                    raise StopIteration
                self.position += 1
                return np.array(Image.open(io.BytesIO(FILES[self.position - 1])))

        class Photos(torch.utils.data.IterableDataset):
            def __iter__(self): return Rest()

        loader = StatefulDataLoader(Photos(), 2, num_workers={workers})
        for _ in range(5):
            print([int(batch.sum()) for batch in itertools.islice(loader, 3)])
            loader.load_state_dict(loader.state_dict())
            print([int(batch.sum()) for batch in loader])
    """
    plain = python(job := write(tmp_path / "job.py", script))
    done = python("-m", "autotune", "run", "--space", "fast", job)
    assert len(plain.stdout.splitlines()) == 10 and done.stdout.startswith(plain.stdout)
    assert "The call cache has answered" in " ".join((done.stdout + done.stderr).split())


def test_a_jupyter_kernel_with_classes_from_a_cell():
    import nbclient
    import nbformat

    cell = f"""
import time, torch, autotune

class InCell(torch.utils.data.Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        time.sleep(0.005)
        return index

result = autotune.tune(torch.utils.data.DataLoader(InCell(), 8), lambda b: None, space={FEW})
assert result.config.num_workers == 2 and len(next(iter(result.loader))) == 8
result
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.NotebookClient(notebook, timeout=200).execute()
    assert "<table>" in notebook.cells[0].outputs[-1]["data"]["text/html"]


def tuned_between_epochs(loader, labels_of, set_epoch=lambda epoch: None):
    """The sorted labels of each epoch, and the workers of the last."""
    loader, seen = adaptive(loader, space={"num_workers": [0, 1, 2, 4]}), []
    for epoch in range(2):
        set_epoch(epoch)
        seen.append(sorted(label for batch in loader for label in labels_of(batch).tolist()))
    return seen, autotune.metrics(loader)["loader/workers"]


def test_a_hugging_face_stream_is_tuned_between_epochs():
    import datasets

    data = datasets.Dataset.from_dict({"label": list(range(160))}).to_iterable_dataset(num_shards=2)
    data = data.shuffle(seed=0, buffer_size=8).map(slowly)
    seen = tuned_between_epochs(DataLoader(data, 8), lambda b: b["label"], data.set_epoch)
    assert seen == ([list(range(160))] * 2, 2)


@pytest.mark.parametrize("wrapped", [False, True])
def test_webdataset_is_tuned_between_epochs(shards, wrapped):
    import webdataset as wds

    data = wds.WebDataset(shards, shardshuffle=False).shuffle(8).decode().to_tuple("cls")
    loader = (wds.WebLoader if wrapped else DataLoader)(
        data.map(slowly).batched(8), batch_size=None
    )
    assert tuned_between_epochs(loader, lambda b: b[0]) == ([list(range(160))] * 2, 2)
