"""A call that is answered from the store gives what the library gives."""

import gzip
import io
import os
import pickle
import random
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cv2
import h5py
import librosa.core.audio
import librosa.filters
import nibabel
import numpy as np
import pytest
import soundfile
import tifffile
import torch
import torchvision.io
from PIL import Image, ImageDraw, ImageFile
from scipy import signal
from torchvision.transforms import v2

from autotune.fast.calls import answers, pillow
from autotune.fast.calls.store import CallStore, format_file
from autotune.fast.calls.store_files import private_store
from autotune.fast.kernels import build
from autotune.fast.library_stage import LibraryStage

NO_READS = SimpleNamespace(dataset=None, collate_fn=None)


@pytest.fixture(autouse=True)
def keeping_every_call(monkeypatch, tmp_path):
    monkeypatch.setattr(answers, "WORTH_A_HIT", (-1, 0))
    monkeypatch.setattr(pillow, "LEAST_BYTES", dict.fromkeys(pillow.LEAST_BYTES, 0))
    monkeypatch.chdir(tmp_path)


def write(name, seed):
    draw = np.random.default_rng(seed)
    pixels = draw.integers(0, 256, (40, 60, 3), np.uint8)
    if name.endswith("flac"):
        soundfile.write(name, draw.uniform(-1, 1, 900), 8000)
    elif name.endswith("npz"):
        np.savez_compressed(name, a=pixels, b=pixels[0])
    elif name.endswith("txt"):
        np.savetxt(name, pixels[0] / 7, delimiter=",")
    elif name.endswith("tif"):
        tifffile.imwrite(name, pixels.astype("u2"), compression="zlib")
    elif name.endswith("nii.gz"):
        volume = nibabel.Nifti1Image(pixels / 7, np.eye(4), dtype=["i2", "f4"][seed % 2])
        nibabel.save(volume, name)
    elif name.endswith("h5"):
        with h5py.File(name, "w") as file:
            file.create_dataset("rows", data=pixels, compression="gzip")
    elif name.startswith("mask"):
        mask = Image.fromarray(pixels).quantize([200, 16, 2][seed % 3])
        mask.save(name, **[{}, {"transparency": 1}, {"transparency": b"\x07\x80"}][seed // 3 % 3])
    elif name.startswith("depth"):
        Image.fromarray(pixels[..., :2] if seed % 2 else pixels[..., 0].astype("u2") * 99).save(
            name
        )
    else:
        tags = Image.Exif()
        tags[0x0112] = 1 + seed % 8
        mode = ["RGB", "L", "CMYK" if name.endswith("jpg") else "RGBA"][seed % 3]
        Image.fromarray(pixels).convert(mode).save(name, exif=tags)


def content(name):
    with open(name, "rb") as file:
        return file.read()


def loaded(file):
    image = Image.open(file)
    image.load()
    return image


def drafted(name):
    image = Image.open(name)
    image.draft("L", (20, 10))
    return image.copy()


def scribbled(name):
    """A write to one copy shows in its resize, and not in the other's."""
    image = loaded(name)
    twin = image.convert(image.mode)
    ImageDraw.Draw(image).line((0, 0, 50, 30), width=9)
    return np.hstack([image.resize((12, 8)), twin.resize((12, 8))])


def cropped_and_drawn_on(name):
    """Neither the image nor its crop sees a write to the other."""
    image = Image.open(name)
    first, second = image.crop((0, 0, 60, 9)), image.crop((0, 0, 60, 9))
    ImageDraw.Draw(first).line((0, 0, 50, 9), width=3)
    ImageDraw.Draw(image).line((0, 9, 50, 0), width=3)
    return np.vstack([image, first, second])


def dotted(name):
    image = Image.open(name)
    image.load()[0, 0] = 7
    return image


def pasted(name):
    canvas = Image.new("RGB", (70, 50))
    canvas.paste(Image.open(name).convert("RGB"), (3, 3))
    return canvas


def from_a_zip(name, then):
    with zipfile.ZipFile(held := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", content(name))
    with zipfile.ZipFile(held).open("member") as file:
        return np.append(np.array(then(Image.open(file))), file.tell())


def row(name):
    with h5py.File(name) as file:
        return file["rows"][3]


IMAGES = [
    loaded,
    drafted,
    lambda name: loaded(io.BytesIO(content(name))),
    lambda name: Image.open(name).convert("RGB").resize((12, 8)),
    lambda name: Image.open(name).convert("RGB").resize((12, 9), Image.NEAREST),
    lambda name: loaded(name).resize((12, 8)),
    lambda name: loaded(name).convert("RGB").resize(size=[30, 20], resample=Image.BILINEAR),
    lambda name: Image.open(name).convert("L").convert("L").convert("RGB").resize((12, 8)),
    lambda name: np.array(Image.open(name).load()[3, 4], ndmin=1),
    lambda name: np.array(Image.open(name)),
    lambda name: np.array(Image.open(name).convert("RGB")),
    lambda name: np.array(dotted(name)),
    lambda name: Image.open(name).crop((3, 2, 50, 31)),
    lambda name: Image.open(name).crop((0, 0, 60, 40)),
    lambda name: Image.open(name).crop((-1, 2, 50, 41)),
    lambda name: Image.open(name).crop((3.5, 2, 50, 31)),
    lambda name: Image.open(name).convert("RGB").crop([3, 2, 50, 31]).rotate(9),
    lambda name: np.array(Image.open(name).crop((3, 2, 50, 31)).crop((1, 2, 9, 7))),
    lambda name: Image.open(name).crop((3, 2, 50, 31)).resize((12, 8)),
    lambda name: from_a_zip(name, np.array),
    lambda name: from_a_zip(name, lambda image: image.convert("RGB").resize((12, 8))),
    cropped_and_drawn_on,
    scribbled,
    dotted,
    pasted,
    lambda name: pickle.loads(pickle.dumps(Image.open(name).convert("RGB"))),
    lambda name: cv2.resize(cv2.imread(name), (12, 8), interpolation=cv2.INTER_AREA),
    lambda name: cv2.imread(name),
    lambda name: cv2.imread(name, cv2.IMREAD_GRAYSCALE),
    lambda name: cv2.imdecode(np.frombuffer(content(name), np.uint8), cv2.IMREAD_UNCHANGED),
    lambda name: torchvision.io.decode_image(name),
]
MASKS = [
    loaded,
    dotted,
    lambda name: loaded(io.BytesIO(content(name))),
    lambda name: np.array(Image.open(name)),
    lambda name: Image.open(name).resize((12, 8), Image.NEAREST).rotate(9),
    lambda name: Image.open(name).crop((-3, 2, 30, 30)).convert("L"),
    lambda name: pickle.loads(pickle.dumps(Image.open(name))),
]
CALLS = {
    "a.jpg": IMAGES,
    "b.png": IMAGES,
    "mask.png": [*MASKS, lambda name: Image.open(name).convert("RGBA")],
    "depth.png": MASKS,
    "c.flac": [
        lambda name: soundfile.read(name)[0],
        lambda name: soundfile.read(name, dtype="float32", start=10)[0],
        lambda name: soundfile.read(io.BytesIO(content(name)))[0],
        lambda name: signal.resample_poly(soundfile.read(name)[0], 1, 2),
        lambda name: signal.resample_poly(soundfile.read(name)[0], 2, 3),
        lambda name: librosa.load(name)[0],
        lambda name: np.append(*librosa.load(name, sr=4000, offset=0.01)),
        lambda name: librosa.filters.mel(sr=8000, n_fft=256, n_mels=20),
        lambda name: librosa.feature.melspectrogram(
            y=soundfile.read(name)[0], sr=8000, n_fft=256, n_mels=20, fmax=3000
        ),
    ],
    "f.tif": [lambda name: tifffile.imread(name)],
    "g.nii.gz": [
        lambda name: nibabel.load(name).get_fdata(),
        lambda name: np.asanyarray(nibabel.load(name).dataobj),
    ],
    "d.npz": [lambda name: np.load(name)["a"], lambda name: np.load(name)["b"]],
    "e.h5": [row],
    "h.txt": [
        lambda name: np.loadtxt(name, delimiter=","),
        lambda name: np.loadtxt(name, np.float32, delimiter=","),
        lambda name: np.loadtxt(Path(name), dtype=float, delimiter=",", skiprows=2, usecols=(0, 2)),
        lambda name: np.loadtxt(name, delimiter=",", skiprows=58, ndmin=2),
        lambda name: np.genfromtxt(name, delimiter=",", dtype="f2"),
    ],
}


def seen_and_spoilt(call, name):
    """All that a program can see of the result, which is then written to."""
    try:
        value = call(name)
    except Exception as error:
        return type(error)
    if isinstance(value, Image.Image):
        seen = type(value), value.mode, value.size, value.format, value.info, value.tobytes()
        seen += (
            dict(value.getexif()),
            value.getpalette(None),
            value.palette and value.palette.mode,
        )
        value.paste(0, (0, 0, 5, 5))
    elif value is not None:
        is_tensor = isinstance(value, torch.Tensor)
        can_grow = value.untyped_storage().resizable() if is_tensor else None
        array = value.numpy() if is_tensor else value
        seen = type(value), array.dtype, array.shape, array.strides, array.tobytes(), can_grow
        array[...] = 0
    return None if value is None else seen


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_calls_and_changes(seed):
    draw, stage = random.Random(seed), LibraryStage(store := private_store(2**26), False)
    for name in CALLS:
        write(name, seed)
    time.sleep(0.03)  # a file is trusted once the clock has ticked
    for turn in range(550):
        name, chance = draw.choice([*CALLS]), draw.random()
        if chance < 0.04:
            write(name, turn)
        elif chance < 0.05 and os.path.exists(name):
            os.remove(name)
        call = draw.choice(CALLS[name])
        with stage.opened(NO_READS):
            answered = seen_and_spoilt(call, name)
        assert answered == seen_and_spoilt(call, name), (turn, name, CALLS[name].index(call))
    assert store.header().counts["hits"] > 10


@pytest.mark.parametrize("name", CALLS)
def test_each_call_is_answered_the_second_time(name):
    write(name, 0)
    time.sleep(0.03)
    for call in CALLS[name]:
        seen_and_spoilt(call, name)  # a library may import its parts at their first use
        stage = LibraryStage(store := private_store(2**22), False)
        counts = []
        for _ in range(2):
            with stage.opened(NO_READS):
                seen_and_spoilt(call, name)
            counts.append(store.header().counts)
        first, both = counts  # a read that opens one file twice has a hit the first time too
        assert both["new"] == first["new"] > 0, CALLS[name].index(call)
        assert both["hits"] == 2 * first["hits"] + first["new"], CALLS[name].index(call)


@pytest.fixture(params=["a.jpg", "b.png"])
def kept_small(request):
    """A file, a stage that has kept only a resize of it, and its pixels."""
    write(name := request.param, 0)
    time.sleep(0.03)
    stage = LibraryStage(private_store(2**22), False)
    with stage.opened(NO_READS):
        loaded(name).convert("RGB").resize((12, 8))
    assert sum(stage.answers.stored.values()) == 12 * 8 * 3 + 1
    return name, stage, loaded(name).tobytes()


def test_pixels_that_are_looked_at_late_are_those_of_the_load(kept_small):
    name, stage, before = kept_small
    with stage.opened(NO_READS):
        image = Image.open(name).convert("RGB")
    write(name, 3)
    assert image.tobytes() == before


def test_a_late_decode_has_the_switch_of_the_load(monkeypatch):
    Image.frombytes("RGB", (90, 90), random.Random(0).randbytes(24300)).save("a.jpg")
    cut, stage = content("a.jpg")[:3000], LibraryStage(private_store(2**22), False)
    with monkeypatch.context() as allowing, stage.opened(NO_READS):
        allowing.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        loaded(io.BytesIO(cut)).resize((9, 9))
        image = loaded(io.BytesIO(cut))
    with monkeypatch.context() as allowing:
        allowing.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        expected = loaded(io.BytesIO(cut)).tobytes()
    assert image.tobytes() == expected and not ImageFile.LOAD_TRUNCATED_IMAGES


def test_code_that_hands_a_core_to_c_gets_a_real_one(kept_small):
    name, stage, before = kept_small

    def read(_):
        canvas = Image.new("RGB", (60, 40))
        canvas.im.paste(loaded(name).im, (0, 0, 60, 40))
        return canvas.tobytes()

    reads = SimpleNamespace(dataset=None, collate_fn=read)
    with LibraryStage(stage.answers.store, False).opened(reads):
        assert read(0) == before


def test_threads_may_be_the_first_to_look(kept_small):
    name, stage, before = kept_small
    for _ in range(20):
        stage.answers.store.is_full = True  # so that each has to decode
        with stage.opened(NO_READS), ThreadPoolExecutor(4) as pool:
            image = loaded(name)
            copies = [image, image, image.convert("RGB"), image.convert("RGB")]
            assert set(pool.map(Image.Image.tobytes, copies)) == {before}


def test_images_that_nothing_has_looked_at_compare_by_their_pixels(kept_small):
    name, stage, _ = kept_small
    with stage.opened(NO_READS):
        one, same, other = (loaded(name).convert("RGB") for _ in range(3))
        assert one == same
        other.putpixel((0, 0), tuple(255 - value for value in one.getpixel((0, 0))))
        assert loaded(name).convert("RGB") != other


def test_the_loop_gets_real_images(kept_small):
    name, stage, before = kept_small
    [image] = stage.fetch(NO_READS, name, lambda name: [loaded(name)])
    image.frombytes(before[::-1])
    assert image.tobytes() == before[::-1]


def next_run():
    """A stage over the store that earlier ones have kept in this folder."""
    is_new, descriptor = not os.path.exists("kept"), os.open("kept", os.O_RDWR | os.O_CREAT)
    if is_new:
        format_file(descriptor, 2**24)
    return LibraryStage(CallStore(descriptor, is_kept=True), False)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_hit_can_be_resized_in_place(is_kept):
    write("c.flac", 0)
    time.sleep(0.03)
    stage = next_run() if is_kept else LibraryStage(private_store(2**22), False)
    for _ in range(2):
        with stage.opened(NO_READS):
            wave = soundfile.read("c.flac")[0]
        wave.resize(2000, refcheck=False)
    assert stage.answers.store.header().counts["hits"] == 1 and not wave[900:].any()


@pytest.mark.parametrize(
    "shrunk",
    [
        lambda side: np.array(Image.open("a.jpg").resize((side, side))),
        lambda side: cv2.resize(cv2.imread("a.jpg"), (side, side), interpolation=cv2.INTER_AREA),
    ],
)
def test_each_run_keeps_one_size_of_its_own(shrunk):
    write("a.jpg", 0)
    time.sleep(0.03)

    def resizes_kept(*sides):
        stage = next_run()
        for side in sides:
            with stage.opened(NO_READS):
                answered = shrunk(side)
            assert np.array_equal(answered, shrunk(side))
        return sum(size for name, size in stage.answers.stored.items() if "resize" in name) // 3

    runs = [(8, 9), (9, 10), (8, 9), (10,), (11,), (12,)]
    assert [resizes_kept(*sides) for sides in runs] == [64, 81, 0, 100, 121, 0]


def test_a_files_bytes_count_once_for_all_its_rows():
    write("e.h5", 0)
    time.sleep(0.03)
    stage = LibraryStage(store := private_store(2**22), False)
    with stage.opened(NO_READS), h5py.File("e.h5") as file:
        rows = [file["rows"][number] for number in range(40)]
    counted = store.header().counts["source_bytes"]
    assert counted == pytest.approx(os.path.getsize("e.h5"), abs=len(rows))


def test_the_store_adds_up_what_its_calls_took(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr(answers, "thread_time", lambda: next(ticks) / 4)
    write("a.png", 0)
    time.sleep(0.03)
    stage = LibraryStage(store := private_store(2**22), False)
    with stage.opened(NO_READS):
        for _ in range(3):
            cv2.imread("a.png")
    counts = store.header().counts
    assert (counts["entries"], counts["hits"], counts["microseconds"]) == (1, 2, 250_000)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("size", [(60, 40), (6, 4)])
def test_a_hit_leaves_the_users_file_where_decoding_does(name, size):
    def position():
        with open(name, "rb") as file:
            Image.open(file).convert("RGB").resize(size).tobytes()
            return file.tell()

    write(name, 0)
    time.sleep(0.03)
    with LibraryStage(store := private_store(2**22), False).opened(NO_READS):
        Image.open(name).tobytes()
        positions = [position(), position()]
    assert positions == [position()] * 2 and store.header().counts["hits"]


def test_a_read_that_looks_at_the_spare_byte_gets_pillows():
    def read(samples):
        return Image.open("a.png").convert("RGB").resize((30, 20)).tobytes("raw", "RGBX")

    write("a.png", 0)
    time.sleep(0.03)
    with LibraryStage(private_store(2**22), True).opened(
        SimpleNamespace(dataset=None, collate_fn=read)
    ):
        ours = [read(None) for _ in range(5)]
    assert ours == [read(None)] * 5


def test_drawing_on_one_view_of_a_kept_image_leaves_the_next():
    write("b.png", 1)
    time.sleep(0.03)
    crop = torchvision.transforms.Compose(
        [torchvision.transforms.Resize(40), torchvision.transforms.CenterCrop((20, 60))]
    )
    expected = crop(Image.open("b.png")).tobytes()
    assert not build.prepare(waits=True)
    with LibraryStage(next_run().answers.store, True).opened(NO_READS):
        for _ in range(5):
            image = Image.open("b.png")
            ImageDraw.Draw(crop(image)).rectangle((0, 0, 30, 10), 0)
            assert crop(image).tobytes() == expected


def test_a_compiled_pipeline_meets_no_stand_in():
    steps = v2.Compose([v2.ToDtype(torch.float32, scale=True)])
    compiled = torch.compile(steps, backend="eager", fullgraph=True)
    reads = SimpleNamespace(dataset=None, collate_fn=compiled)
    with LibraryStage(None, True).opened(reads):
        assert compiled(torch.full((3, 2, 2), 255, dtype=torch.uint8)).sum() == 12


@pytest.mark.parametrize("opened", [gzip.open, lambda name: io.BytesIO(content(name[:-3]))])
def test_a_buffered_reader_of_other_bytes_than_a_files(opened):
    write("b.png", 0)
    Path("b.png.gz").write_bytes(gzip.compress(content("b.png")))
    time.sleep(0.03)
    expected = Image.open("b.png").tobytes()
    for _ in range(2):
        with next_run().opened(NO_READS):
            loaded(io.BufferedReader(opened("b.png.gz"))).resize((12, 8))
            assert loaded(io.BufferedReader(opened("b.png.gz"))).tobytes() == expected


def test_a_damaged_member_of_a_zip_file_still_raises():
    write("b.png", 0)
    with zipfile.ZipFile(held := io.BytesIO(), "w") as archive:
        archive.write("b.png")
    with zipfile.ZipFile(held) as archive, next_run().opened(NO_READS):
        loaded(archive.open("b.png")).tobytes()
        archive.getinfo("b.png").CRC += 1
        with pytest.raises(zipfile.BadZipFile):
            loaded(archive.open("b.png"))


def test_a_programs_own_function_in_a_librarys_place_always_runs(monkeypatch):
    write("a.jpg", 0)
    time.sleep(0.03)
    usual, shifts = cv2.imread, iter(range(2))
    monkeypatch.setattr(cv2, "imread", lambda name: usual(name) + next(shifts))
    with next_run().opened(NO_READS):
        assert (cv2.imread("a.jpg") + 1 == cv2.imread("a.jpg")).all()


def test_a_series_in_two_files_follows_the_second():
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.ome.tif">{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'SizeX="4" SizeY="4" SizeZ="2" SizeC="1" SizeT="1" DimensionOrder="XYZCT" Type="uint8"'
    text = (
        f'<?xml version="1.0"?><OME UUID="0"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
    )
    tifffile.imwrite("0.ome.tif", np.zeros((4, 4), "u1"), description=text, metadata=None)
    for value in (1, 2):
        tifffile.imwrite("1.ome.tif", np.full((4, 4), value, "u1"))
        time.sleep(0.03)
        with next_run().opened(NO_READS):
            assert tifffile.imread("0.ome.tif")[:, 0, 0].tolist() == [0, value]


def test_a_function_that_a_read_has_kept_is_the_librarys_afterwards():
    write("a.jpg", 0)
    time.sleep(0.03)
    with (stage := next_run()).opened(NO_READS):
        kept = cv2.imread
    kept("a.jpg")
    assert not stage.answers.stored


def test_a_filter_bank_that_warns_does_so_each_time():
    with LibraryStage(private_store(2**22), False).opened(NO_READS):
        for _ in range(2):
            with pytest.warns(UserWarning, match="Empty filters"):
                librosa.filters.mel(sr=8000, n_fft=32, n_mels=128)


def test_text_with_a_converter_of_the_users_is_always_parsed():
    write("h.txt", 0)
    time.sleep(0.03)
    stage = LibraryStage(private_store(2**22), False)
    for number in range(2):
        with stage.opened(NO_READS):
            parsed = np.loadtxt("h.txt", delimiter=",", converters=lambda _: number)  # noqa: B023
        assert (parsed == number).all()
