"""Files, tables and random generators that live inside libraries."""

import multiprocessing
import os
import time
from types import SimpleNamespace

import cv2
import h5py
import nibabel
import numba
import numpy as np
import pandas
import pytest
import safetensors.torch
import sentencepiece
import soundfile
import tifffile
import torch
from fast_kit import HALF, Data, as_stock, decode
from PIL import Image, ImageFont
from scipy.io import loadmat, savemat, wavfile
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, get_worker_info

import autotune
from autotune.fast import codec
from autotune.loaders.batches import exact_digest
from autotune.process.quarantine import Quarantine
from autotune.process.quiet_context import QuietContext
from autotune.state.snapshot import Snapshot
from autotune.state.walk import ReadWalk
from kit import Rows, adaptive, codes, slow, tune


def save_hdf5(path, value):
    with h5py.File(f"{path}.new", "w") as file:
        file["x"] = [value]
    os.replace(f"{path}.new", path)


def load_hdf5(path):
    with h5py.File(path) as file:
        return file["x"][0]


FORMATS = {
    "png": (
        lambda path, value: cv2.imwrite(path, np.full((2, 2), value, "B")),
        lambda path: cv2.imread(path).max(),
    ),
    "h5": (save_hdf5, load_hdf5),
    "wav": (
        lambda path, value: soundfile.write(path, [value / 8], 8000),
        lambda path: soundfile.read(path)[0][0],
    ),
    "scipy.wav": (
        lambda path, value: wavfile.write(path, 8000, np.int16([value])),
        lambda path: wavfile.read(path)[1][0],
    ),
    "npy": (np.save, np.load),
    "mapped.npy": (np.save, lambda path: np.load(path, mmap_mode="r")),
    "npz": (np.savez, lambda path: np.load(path)["arr_0"]),
    "mat": (lambda path, value: savemat(path, {"x": value}), lambda path: loadmat(path)["x"][0, 0]),
    "pt": (lambda path, value: torch.save(torch.tensor(value), path), torch.load),
    "csv": (
        lambda path, value: pandas.DataFrame({"x": [value]}).to_csv(path),
        lambda path: pandas.read_csv(path).x[0],
    ),
    "parquet": (
        lambda path, value: pandas.DataFrame({"x": [value]}).to_parquet(path),
        lambda path: pandas.read_parquet(path).x[0],
    ),
    "bmp": (
        lambda path, value: Image.new("L", (2, 2), value).save(path),
        lambda path: np.max(Image.open(path)),
    ),
    "tif": (
        lambda path, value: tifffile.imwrite(path, np.full((2, 2), value)),
        lambda path: tifffile.imread(path).max(),
    ),
    "lzw.tif": (
        lambda path, value: Image.new("L", (2, 2), value).save(path, compression="tiff_lzw"),
        lambda path: np.max(Image.open(path)),
    ),
    "nii": (
        lambda path, value: nibabel.save(nibabel.Nifti1Image(np.float32([value]), None), path),
        lambda path: nibabel.load(path).get_fdata().max(),
    ),
    "safetensors": (
        lambda path, value: safetensors.torch.save_file({"x": torch.tensor(value)}, path),
        lambda path: safetensors.torch.load_file(path)["x"],
    ),
}


@pytest.mark.parametrize("ending", FORMATS)
def test_a_file_that_is_read_through_c_changes(ending, tmp_path):
    save, load = FORMATS[ending]
    paths = [f"{tmp_path}/{index}.{ending}" for index in range(48)]

    def between(epoch, dataset):
        for path in {0: paths, 2: paths[40:41]}.get(epoch, ()):
            save(path, epoch)
        time.sleep(0.05)

    make = lambda: Data(read=lambda index: decode(float(load(paths[index]))))  # noqa: E731
    assert as_stock(make, between, count=4, shuffle=False).hit_share > 0.7


def test_a_palette_whose_alpha_alone_changes():
    image = Image.new("P", (2, 2))

    def between(epoch, dataset):
        image.putpalette([9, 9, 9, epoch // 2], "RGBA")

    make = lambda: Data(read=lambda index: decode(index + image.getpalette(None)[3]))  # noqa: E731
    between(0, None)
    assert as_stock(make, between, count=4).hit_share == HALF


def test_a_tokenizer_that_is_told_a_new_length():
    def make():
        tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        data = Data(read=lambda i: decode(len(tokenizer.encode("a " * (40 if i == 40 else 3)))))
        data.tokenizer = tokenizer
        return data

    def between(epoch, data):
        data.tokenizer.enable_truncation(8 + epoch // 2)

    assert as_stock(make, between, count=4, shuffle=False).hit_share == HALF


@pytest.mark.parametrize("space", ["default", "fast"])
def test_a_large_data_frame_gets_workers_until_it_is_relabelled(space):
    frame = pandas.DataFrame({"name": [f"n{i}" for i in range(100_000)], "label": 0})
    data = Rows(
        240, lambda i: (slow(int(frame.iloc[5 * i]["label"]), 0.008), bool(get_worker_info()))
    )
    seen = []
    for number, (labels, in_worker) in enumerate(adaptive(DataLoader(data, 4), space=space)):
        seen += labels.tolist()
        if number == 40:
            assert in_worker.all()
            frame.loc[5 * 165, "label"] = 7
    assert seen == [7 * (index == 165) for index in range(240)]


@numba.njit
def numba_noise():
    return np.random.random()


@pytest.mark.parametrize("space", ["default", "fast"])
@pytest.mark.parametrize("noise", [lambda: cv2.randu(np.zeros(1), 0, 1).item(), numba_noise])
def test_native_noise_never_repeats(noise, space):
    noise()
    data = Rows(240, lambda index: slow(noise() if index % 100 > 90 else 0.0, 0.008))
    loader = adaptive(DataLoader(data, 4), space=space)
    drawn = [value for _ in range(3) for batch in loader for value in batch.tolist() if value]
    assert len(set(drawn)) == len(drawn) == 54
    assert space == "fast" or autotune.metrics(loader)["loader/workers"]


def test_tune_adds_no_stock_workers_that_would_repeat_opencvs_noise():
    result = tune(
        DataLoader(
            Rows(2000, lambda i: slow(i == 1777 and cv2.randu(np.zeros(1), 0, 1).size) + 0), 8
        )
    )
    assert result.config.num_workers == 0 and "repeated-augmentation" in codes(result)


@pytest.mark.parametrize("library", ["tokenizers", "sentencepiece"])
def test_sampling_that_cannot_be_seeded_is_neither_moved_nor_cached(library, tmp_path, capsys):
    if library == "tokenizers":
        tokenizer = Tokenizer(models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=0.001))
    else:
        options = {"model_prefix": f"{tmp_path}/m", "vocab_size": 8, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["aa ab"] * 9), **options)
        tokenizer = sentencepiece.SentencePieceProcessor(
            f"{tmp_path}/m.model", enable_sampling=True, alpha=9.0
        )
    data = Rows(120, lambda index: slow(bool(tokenizer.encode("aa") and get_worker_info()), 0.005))
    loader = adaptive(DataLoader(data, 4), space="fast")
    assert not torch.cat(list(loader)).any() and "loader/cache_hits" not in autotune.metrics(loader)
    assert "repeated-augmentation: Reads draw from tokenizer" in capsys.readouterr().err


def test_added_workers_hold_no_lock_on_an_hdf5_file(tmp_path):
    with h5py.File(path := tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.zeros(400)

    def read(index):
        with h5py.File(path) as file:
            return slow(file["rows"][index], 0.01), get_worker_info() is not None

    written = 0
    for values, in_workers in adaptive(DataLoader(Rows(400, read), 4)):
        assert values.tolist() == [written] * 4
        if in_workers[0] or written:
            with h5py.File(path, "r+") as file:
                file["rows"][:] = (written := written + 1)
    assert written


def test_added_workers_read_an_hdf5_file_that_the_program_has_open(tmp_path):
    save_hdf5(path := tmp_path / "rows.h5", 1)

    def read(index):
        with h5py.File(path):
            return slow(get_worker_info() is not None, 0.01)

    with h5py.File(path):
        loader = adaptive(DataLoader(Rows(400, read), 4))
        assert list(loader)[-1].all()


def test_a_check_holds_no_lock_on_an_hdf5_file(tmp_path):
    save_hdf5(path := tmp_path / "rows.h5", 1)
    context = QuietContext(Quarantine())
    near, far = multiprocessing.Pipe()
    check = context.Process(target=lambda: (h5py.File(path), far.send("open"), far.recv()))
    check.start()
    try:
        assert near.recv() == "open"
        with h5py.File(path, "w") as file:
            assert not file.keys()
    finally:
        check.kill()
        check.join()


def test_a_font_and_an_equaliser_are_state():
    clahe, font = cv2.createCLAHE(), ImageFont.load_default(12)
    state = Snapshot(ReadWalk(DataLoader([clahe, font])))
    clahe.apply(np.ones((16, 16), "B")), font.getmask("a")
    assert not state.walk.unchecked and not state.changes()
    clahe.setClipLimit(3)
    assert state.changes() == ["dataset[0]"]


def test_a_tokenizers_result_comes_back_whole():
    from transformers import BatchEncoding

    result = BatchEncoding({"input_ids": [1]}, n_sequences=2)
    assert vars(codec.decode(b"".join(codec.encode(result)))) == vars(result)


def test_a_frames_attrs_are_state():
    reads = SimpleNamespace(dataset=[frame := pandas.DataFrame({"a": [1]})], collate_fn=None)
    snapshot = Snapshot(ReadWalk(reads))
    frame.attrs["size"] = 2
    assert snapshot.changes() == ["dataset[0]"]


def test_the_warnings_that_a_tokenizer_has_given_are_no_state():
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"a": 0, "_": 1}, "a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    sample = tokenizer("a")
    snapshot = Snapshot(ReadWalk(SimpleNamespace(dataset=Rows(1, tokenizer), collate_fn=None)))
    DataCollatorWithPadding(tokenizer)([sample])
    assert not snapshot.changes()
    tokenizer.padding_side = "left"
    assert snapshot.changes()


def test_equal_graphs_have_equal_digests():
    from torch_geometric.data import Data

    one, same, other = (Data(x=torch.full((3, 2), value)) for value in (1, 1, 2))
    assert exact_digest(one) == exact_digest(same) != exact_digest(other)
