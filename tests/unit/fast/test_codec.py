import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from autotune.fast.codec import decode, encode
from autotune.fast.store import ALIGNMENT
from autotune.loaders.batches import exact_digest


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = torch.ones(3).as_subclass(Tagged)
    tensor.tag = "a"
    return tensor


SAMPLES = [
    torch.tensor(3),
    torch.zeros(0, 2),
    torch.ones(3, dtype=torch.bfloat16),
    torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1),
    torch.eye(3).to_sparse(),
    tagged(),
    np.arange(10, dtype=">i2")[::-2],
    np.array(["a", None], dtype=object),
    np.float32(2),
    *(Image.effect_noise((5, 3), 40).convert(mode) for mode in ("1", "L", "P", "RGB", "CMYK", "F")),
    {"text": "é", "more": [b"\0", (None, 1.5)]},
]


@pytest.mark.parametrize("sample", SAMPLES, ids=range(len(SAMPLES)))
def test_a_sample_comes_back_as_it_was(sample):
    record = b"".join(encode(sample))
    back = decode(record)
    assert type(back) is type(sample) and exact_digest(back) == exact_digest(sample)
    assert len(record) % ALIGNMENT == 0


def test_the_layout_and_the_attributes_are_kept():
    permuted, own = decode(b"".join(encode((SAMPLES[3], tagged()))))
    assert permuted.stride() == SAMPLES[3].stride() and own.tag == "a"


def test_a_view_takes_only_its_own_bytes_and_comes_back_as_a_copy():
    record = b"".join(encode(torch.zeros(1000, 1000)[5]))
    decode(record).add_(1)
    assert len(record) < 4200 and not decode(record).any()


@pytest.mark.parametrize("kind", [torch.float32, torch.bool, torch.bfloat16, torch.float8_e5m2])
def test_a_tensor_and_its_copy_can_still_be_resized(kind):
    tensor = torch.ones(2, 3).to(kind)
    copy = decode(b"".join(encode(tensor)))
    assert copy.dtype == kind and copy.float().sum() == 6
    assert tensor.resize_(50).shape == copy.resize_(50).shape == (50,)


@pytest.mark.parametrize(
    "sample",
    [{"classes": {3, 11}}, frozenset("ab"), np.zeros(2, np.dtype("i1", metadata={"a": 1}))],
)
def test_what_would_come_back_otherwise_is_refused(sample):
    with pytest.raises(pickle.PicklingError):
        encode(sample)


def test_bytes_that_look_like_a_set_are_kept():
    assert decode(b"".join(encode(sample := (pickle.dumps({1, 2}), {1})))) == sample


@pytest.mark.parametrize(("kind", "is_in_use"), [("JPEG", False), ("PNG", True)])
def test_an_image_stays_undecoded_where_that_can_matter(kind, is_in_use):
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), kind)
    with pytest.raises(pickle.PicklingError):
        encode(image := Image.open(file), is_in_use)
    assert image.tile
    image.load()
    assert decode(b"".join(encode(image, is_in_use))).size == (64, 64)


@pytest.mark.parametrize("transparency", [7, bytes(range(200))])
def test_a_palette_keeps_its_transparency(transparency):
    image = Image.frombytes("P", (16, 16), bytes(range(256)))
    image.putpalette(bytes(range(256)) * 3)
    image.save(file := io.BytesIO(), "PNG", transparency=transparency)
    back = decode(b"".join(encode(Image.open(io.BytesIO(file.getvalue())), False)))
    first, second = (one.convert("RGBA") for one in (back, Image.open(file)))
    assert first.tobytes() == second.tobytes() and first.info == second.info
