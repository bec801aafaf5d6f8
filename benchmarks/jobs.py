"""Jobs as users write them: real libraries, real photographs, a real HTTP server on loopback.

A job is a function that returns the loader as written, and one step. The step is a sleep in place
of a GPU, short enough that loading bounds the job on two cores. Data is written once, under TMPDIR.
Needs torchvision, scikit-image, scikit-learn, h5py and tokenizers<1.
"""

from __future__ import annotations

import http.client
import http.server
import io
import multiprocessing
import os
import random
import struct
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import datasets, transforms
from workloads import Job, accelerator

DATA = Path(tempfile.gettempdir(), "arena-jobs")
NORMALIZE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def written(name: str, write: Callable[[Path], None]) -> Path:
    folder = DATA / name
    if not (folder / "complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write(folder)
        (folder / "complete").touch()
    return folder


def photo_folder(count: int, size: tuple[int, int]) -> Path:
    """Distinct crops of the photographs that scikit-image and scikit-learn ship."""

    def write(folder: Path) -> None:
        from skimage import data
        from sklearn.datasets import load_sample_images

        arrays = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
        sources = [Image.fromarray(a) for a in (*arrays, *load_sample_images().images)]
        draw = random.Random(0)
        for number in range(count):
            source = sources[number % len(sources)]
            width, height = (side * draw.uniform(0.7, 1) for side in source.size)
            left, top = (
                draw.uniform(0, source.width - width),
                draw.uniform(0, source.height - height),
            )
            file = folder / f"class{number % len(sources)}" / f"{number}.jpg"
            file.parent.mkdir(exist_ok=True)
            box = (left, top, left + width, top + height)
            source.resize(size, Image.BICUBIC, box).save(file, quality=92)

    return written(f"photos-{count}-{size[0]}", write)


def digit_folder(training: int, test: int) -> Path:
    """Noise in the files of MNIST."""

    def write(folder: Path) -> None:
        raw, draw = folder / "MNIST" / "raw", np.random.default_rng(0)
        raw.mkdir(parents=True, exist_ok=True)
        for part, count in (("train", training), ("t10k", test)):
            images = draw.integers(0, 256, count * 784, dtype=np.uint8).tobytes()
            labels = draw.integers(0, 10, count, dtype=np.uint8).tobytes()
            header = struct.pack(">4i", 2051, count, 28, 28)
            (raw / f"{part}-images-idx3-ubyte").write_bytes(header + images)
            (raw / f"{part}-labels-idx1-ubyte").write_bytes(
                struct.pack(">2i", 2049, count) + labels
            )

    return written(f"digits-{training}-{test}", write)


def mnist() -> Job:
    """The classic recipe. Nothing in it is random."""
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.5,), (0.5,))])
    data = datasets.MNIST(digit_folder(20_000, 10), transform=steps)
    return DataLoader(data, 32, shuffle=True, num_workers=4), accelerator(0.0007)


def imagenet() -> Job:
    """The first transform is random, so only decoding repeats."""
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), NORMALIZE]
    data = datasets.ImageFolder(photo_folder(1280, (500, 375)), transforms.Compose(steps))
    return DataLoader(data, 32, shuffle=True, num_workers=4), accelerator(0.020)


def camera() -> Job:
    """Large photographs, shrunk before anything random happens."""
    steps = [transforms.Resize(144), transforms.RandomCrop(128), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), NORMALIZE]
    data = datasets.ImageFolder(photo_folder(384, (1600, 1200)), transforms.Compose(steps))
    return DataLoader(data, 16, shuffle=True, num_workers=2), accelerator(0.020)


def validation() -> Job:
    """The same tensors every epoch."""
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), NORMALIZE]
    data = datasets.ImageFolder(photo_folder(1280, (500, 375)), transforms.Compose(steps))
    return DataLoader(data, 32, num_workers=2), accelerator(0.020)


def table() -> Job:
    """Rows in memory, indexed one at a time and stacked again."""
    draw = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.rand(400_000, 64, generator=draw), torch.arange(400_000))
    return DataLoader(data, 1024, shuffle=True), accelerator(0.001)


class Sentences(Dataset):
    def __init__(self, texts: list[str], tokenizer: Any) -> None:
        self.texts, self.tokenizer = texts, tokenizer

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids = self.tokenizer.encode(self.texts[index]).ids[:512]
        return {"input_ids": torch.tensor(ids), "label": index % 2}


def pad(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "labels": torch.tensor([row["label"] for row in rows])}


def text() -> Job:
    """Tokenised on every read."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import BertWordPieceTokenizer, Tokenizer

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus = "".join(file.read_text(encoding="utf-8") for file in files)
    texts = [corpus[i * 900 : i * 900 + 400 + i * 7919 % 1600] for i in range(4000)]

    def write(folder: Path) -> None:
        trained = BertWordPieceTokenizer()
        trained.train_from_iterator(texts, vocab_size=8000, show_progress=False)
        trained.save(str(folder / "tokenizer.json"))

    tokenizer = Tokenizer.from_file(str(written("text", write) / "tokenizer.json"))
    return DataLoader(Sentences(texts, tokenizer), 32, True, collate_fn=pad), accelerator(0.005)


class Scans(Dataset):
    """Its randomness is inside `__getitem__`, with no pipeline to cut."""

    def __init__(self, file: Path) -> None:
        self.file, self.handle = file, None

    def __len__(self) -> int:
        return 192

    def read(self, index: int) -> np.ndarray:
        import h5py

        self.handle = self.handle or h5py.File(self.file)
        return self.handle["scans"][index]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        x, y, z = (random.randrange(32) for _ in range(3))
        patch = self.read(index)[x : x + 64, y : y + 64, z : z + 64]
        return torch.from_numpy(patch.astype("f") / 1024)[None], index % 2


def scans() -> Job:
    """Compressed volumes in HDF5, and a random patch of each."""

    def write(folder: Path) -> None:
        import h5py

        draw = np.random.default_rng(0)
        with h5py.File(folder / "scans.h5", "w") as file:
            shape = (96, 96, 96)
            stored = file.create_dataset(
                "scans", (192, *shape), "i2", chunks=(1, *shape), compression="gzip"
            )
            for index in range(192):
                stored[index] = draw.integers(-8, 9, shape).cumsum(2)

    return DataLoader(Scans(written("scans", write) / "scans.h5"), 4, True), accelerator(0.010)


class Objects(Dataset):
    def __init__(self, port: int, keys: list[str], transform: Callable[[Any], Any]) -> None:
        self.port, self.keys, self.transform = port, keys, transform

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("GET", "/" + self.keys[index])
        image = Image.open(io.BytesIO(connection.getresponse().read())).convert("RGB")
        connection.close()
        return self.transform(image), index % 6


def bucket() -> Job:
    """Small photographs from an object store that takes 40 ms to answer."""
    folder = photo_folder(1920, (160, 120))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            time.sleep(0.040)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + (folder / self.path[1:]).read_bytes())

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def service_actions(self) -> None:
            if os.getppid() != owner:
                os._exit(0)

    owner, server = os.getpid(), Server(("127.0.0.1", 0), Handler)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    server.socket.close()
    keys = sorted(str(file.relative_to(folder)) for file in folder.glob("*/*.jpg"))
    steps = transforms.Compose([transforms.RandomCrop(96), transforms.ToTensor(), NORMALIZE])
    data = Objects(server.server_address[1], keys, steps)
    return DataLoader(data, 16, shuffle=True, num_workers=4), accelerator(0.008)


JOBS: dict[str, Callable[[], Job]] = {
    job.__name__: job for job in (mnist, imagenet, camera, validation, table, text, scans, bucket)
}
