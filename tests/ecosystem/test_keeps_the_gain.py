"""Ordinary datasets get workers, under `tune` and `adaptive`, and keep them."""

import http.client
import http.server
import os
import sqlite3
import subprocess
import sys
import threading
import time

import datasets
import h5py
import lmdb
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from kit import adaptive, codes, python, tune, write

LENGTH = 200


class Waiting(Dataset):
    """So that workers pay on any machine."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        time.sleep(0.008)
        return self.dataset[index], get_worker_info() is not None


class PerProcess:
    def __init__(self, connect, read):
        self.connect, self.read, self.pid = connect, read, None

    def __getitem__(self, index):
        if self.pid != os.getpid():
            self.handle, self.pid = self.connect(), os.getpid()
        return self.read(self.handle, index)


@pytest.fixture
def image_folder(tmp_path):
    (tmp_path / "cats").mkdir()
    for index in range(LENGTH):
        Image.new("RGB", (40, 40), index).save(tmp_path / "cats" / f"{index}.jpg")
    return ImageFolder(
        tmp_path, v2.Compose([v2.RandomResizedCrop(16), v2.RandAugment(), v2.ToImage()])
    )


@pytest.fixture
def hugging_face(tmp_path):
    datasets.Dataset.from_dict({"x": range(LENGTH)}).save_to_disk(tmp_path / "rows")
    rows = datasets.load_from_disk(tmp_path / "rows").shuffle(seed=0)
    return rows.with_transform(lambda batch: {"x": torch.tensor(batch["x"]) + torch.rand(())})


@pytest.fixture
def memory_map(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((LENGTH, 64)))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r+")
    return PerProcess(lambda: rows, lambda rows, index: np.array(rows[index]))


@pytest.fixture
def hdf5(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.ones((LENGTH, 4))
    return PerProcess(lambda: h5py.File(tmp_path / "rows.h5"), lambda file, i: file["rows"][i])


@pytest.fixture
def sqlite(tmp_path):
    with sqlite3.connect(tmp_path / "rows.db") as database:
        database.execute("create table rows as select 1 as x")
    query = "select x + ? from rows"
    return PerProcess(
        lambda: sqlite3.connect(tmp_path / "rows.db"),
        lambda db, i: db.execute(query, [i]).fetchone(),
    )


def read_lmdb(environment, index):
    with environment.begin() as transaction:
        return len(transaction.get(b"row"))


@pytest.fixture
def lightning_db(tmp_path):
    with lmdb.open(str(tmp_path)) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"row", b"data")
    return PerProcess(lambda: lmdb.open(str(tmp_path), readonly=True, max_spare_txns=1), read_lmdb)


@pytest.fixture
def web():
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n7")

    def read(connection, index):
        connection.request("GET", "/")
        return int(connection.getresponse().read())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        dataset = PerProcess(lambda: http.client.HTTPConnection(*server.server_address), read)
        dataset[0]  # a look at one sample, as scripts take
        yield dataset
        dataset.handle.close()
        server.shutdown()


@pytest.mark.parametrize(
    "kind", ["image_folder", "hugging_face", "memory_map", "hdf5", "sqlite", "lightning_db", "web"]
)
def test_it_gets_workers(kind, request, capsys):
    loader = DataLoader(Waiting(request.getfixturevalue(kind)), 4, shuffle=True)
    result = tune(loader)
    assert result.config.num_workers == 2 and "fork-unsafe" not in codes(result)
    tuned = adaptive(loader)
    for _ in range(2):
        assert [in_worker for _, in_worker in tuned][-1].all()
    assert "not-adapted" not in capsys.readouterr().err


def test_ended_workers_hold_no_lmdb_reader_slot(lightning_db, tmp_path):
    script = f"import lmdb; env = lmdb.open({str(tmp_path)!r}); print(flush=True); input()"
    script += "; print(env.reader_check())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as other_rank:
        other_rank.stdout.readline()
        loader = DataLoader(Waiting(lightning_db), 4)
        tune(loader, run_step="here")
        list(adaptive(loader))
        assert other_rank.communicate("\n")[0] == "0\n"


def test_a_tokenizer_that_has_used_its_threads_is_named_once(tmp_path):
    script = """
        import os
        os.environ.pop("TOKENIZERS_PARALLELISM", None)
        import tokenizers, torch
        from kit import Rows, slow, tune

        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        tokenizer.encode_batch(["a"] * 100)
        data = Rows(2000, lambda index: slow(len(tokenizer.encode_batch(["a", "a"]))))
        result = tune(torch.utils.data.DataLoader(data, 8), run_step="here")
        print(result.config.num_workers, *(finding.code for finding in result.findings))
    """
    done = python(write(tmp_path / "job.py", script))
    assert done.stdout.startswith("2 ") and "fork" not in done.stderr
    assert "lost-threads" in done.stdout
