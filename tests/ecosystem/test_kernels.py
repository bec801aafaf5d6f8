"""The kernels give the libraries' bits, and leave the generators as those do."""

import io
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, functional, v2

from autotune.fast import library_survey
from autotune.fast.calls import answers, pillow
from autotune.fast.calls.store_files import private_store
from autotune.fast.kernels import affine, blur, build, colours, geometry, pipelines, resizing
from autotune.fast.library_stage import LibraryStage
from autotune.platform import system

NO_READS = SimpleNamespace(dataset=None, collate_fn=None)


@pytest.fixture(autouse=True)
def compiled_and_unchecked(monkeypatch):
    """The checks would hide a kernel that is wrong."""
    assert build.prepare(waits=True) == ""
    monkeypatch.setattr(pipelines, "FIRST_CHECKS", 0)
    monkeypatch.setattr(pipelines, "LEAST_PIXELS", 0)


def picture(draw, mode):
    size = draw.randint(1, 150), draw.randint(1, 150)
    image = Image.frombytes(mode, size, draw.randbytes(4 * size[0] * size[1]))
    image.info = draw.choice([{}, {"dpi": (72, 72), "icc_profile": b"profile"}])
    return image


def outcome(pipeline, image, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        return pipelines._bits_of(pipeline(image.copy()))
    except Exception as error:
        return type(error)


def assert_as_written(pipeline, images):
    stage = LibraryStage(None, True)
    for seed, image in enumerate(images):
        with stage.opened(NO_READS):
            ours = outcome(pipeline, image, seed)
        is_equal = ours == outcome(pipeline, image, seed)
        assert is_equal, (pipeline, image)
    return sum(stage.pipelines._calls.values())


def random_pipeline(draw, library, bands):
    def size():
        return draw.choice([draw.randint(1, 60), (draw.randint(1, 60), draw.randint(1, 60))])

    def mode():
        return InterpolationMode(draw.choice(["nearest", "bilinear", "bicubic", "lanczos"]))

    moves = [
        lambda: library.Resize(size(), mode()),
        lambda: library.RandomResizedCrop(size(), interpolation=mode()),
        lambda: library.CenterCrop(size()),
        lambda: library.RandomCrop(size(), draw.choice([None, 0, 4, (1, 2)]), draw.random() < 0.2),
        lambda: library.RandomCrop(
            size(), draw.choice([4, 50]), padding_mode=draw.choice(["edge", "reflect", "symmetric"])
        ),
        lambda: library.RandomHorizontalFlip(),
        lambda: library.RandomVerticalFlip(0.7),
        lambda: library.ColorJitter(
            *(draw.choice([0, 0.4, 2]) for _ in "bcs"), draw.choice([0, 0.2])
        ),
        lambda: library.RandomInvert(),
        lambda: library.RandomApply([draw.choice(moves)(), draw.choice(moves)()], 0.7),
    ]
    normalize = library.Normalize([draw.random() for _ in range(bands)], [0.3] * bands)
    endings = [[], [library.PILToTensor()], [v1.ToTensor()], [v1.ToTensor(), normalize]]
    endings += [[library.PILToTensor(), library.ConvertImageDtype(torch.half), normalize]]
    endings += [[v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalize]]
    stages = [draw.choice(moves)() for _ in range(draw.randint(1, 3))]
    return library.Compose(stages + draw.choice(endings))


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_any_pipeline(library, mode):
    draw, fused = random.Random(mode), 0
    for _ in range(150):
        pipeline = random_pipeline(draw, library, len(mode))
        fused += assert_as_written(pipeline, [picture(draw, mode) for _ in range(3)])
    assert (fused > 100) == (mode != "RGBA")


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("interpolation", ["bicubic", "random"])
def test_timm(is_training, interpolation):
    interpolation = interpolation if is_training else "bilinear"
    pipeline, draw = (
        create_transform(32, is_training, interpolation=interpolation),
        random.Random(0),
    )
    assert assert_as_written(pipeline, [picture(draw, "RGB") for _ in range(30)]) >= 30


@pytest.mark.parametrize("name", resizing.FILTERS)
def test_the_resize_is_proven_against_this_pillow(name):
    assert resizing.can_resize(name, 100, 100)


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_a_stage_of_the_users_that_calls_the_functions(mode):
    def stage(image):
        size, filters = [random.randint(1, 40), random.randint(1, 40)], list(InterpolationMode)
        cropped = functional.resized_crop(image, 0, 0, 30, 30, size, kind := random.choice(filters))
        image = functional.resize(cropped, random.randint(1, 40))
        is_converted = random.random() < 0.5
        has_kernel = kind.value.removesuffix("-exact") in resizing.FILTERS
        resizes = [has_kernel, image is not cropped] * (mode == "RGB")
        with_kernels.extend(filter(None, [*resizes, is_converted]))
        return functional.to_tensor(image) if is_converted else image

    draw, with_kernels = random.Random(0), []
    fused = assert_as_written(stage, [picture(draw, mode) for _ in range(100)])
    assert fused == (0 if mode == "RGBA" else len(with_kernels) // 2)  # each also runs as written


def test_the_blends_are_proven_against_this_pillow():
    assert colours.proven_bias() is not None


def test_a_hooked_stage_runs_as_written():
    calls, flip = [], v1.RandomHorizontalFlip()
    flip.register_forward_hook(lambda *_: calls.append(1))
    pipeline = v1.Compose([v1.Resize(8), flip, v1.ToTensor()])
    assert assert_as_written(pipeline, [picture(random.Random(0), "RGB")]) == len(calls) == 2


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_any_pipeline_on_the_pixels_of_the_call_store(library, mode, monkeypatch):
    monkeypatch.setattr(answers, "WORTH_A_HIT", (-1, 0))
    monkeypatch.setattr(pillow, "LEAST_BYTES", dict.fromkeys(pillow.LEAST_BYTES, 0))
    draw, stage = random.Random(mode), LibraryStage(store := private_store(2**26), True)
    for turn in range(200):
        if not turn % 10:
            picture(draw, mode).save(file := io.BytesIO(), draw.choice(["jpeg", "png"]))
        pipeline = random_pipeline(draw, library, len(mode))

        def read(_, pipeline=pipeline, file=file):
            image = Image.open(file).convert(mode)
            box = random.randrange(image.width), random.randrange(image.height), *image.size
            result = pipeline(image.crop(box) if random.random() < 0.3 else image)
            if isinstance(result, Image.Image):
                result.putpixel((0, 0), 7)  # it is not the store's
            return result

        with stage.opened(NO_READS):
            ours = outcome(read, {}, turn)
        is_equal = ours == outcome(read, {}, turn)
        assert is_equal, pipeline
    assert store.header().counts["hits"] > 150


def test_a_resize_that_the_user_calls():
    def stage(image):
        size = random.randint(1, 40), random.randint(1, 40)
        given = random.choice(
            [(), (None,), *((one,) for one in Image.Resampling), (2, (0, 0, 1, 1))]
        )
        return image.resize(size, *given, **random.choice([{}, {}, {"reducing_gap": 2.0}]))

    draw = random.Random(0)
    assert assert_as_written(stage, [picture(draw, "RGB") for _ in range(200)]) > 30


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_blur_that_the_user_calls(mode):
    def stage(image):
        radius = random.choice([*[random.uniform(0, 6)] * 7, random.randint(0, 5), (1, 2)])
        kind = random.choice([*[ImageFilter.GaussianBlur] * 8, ImageFilter.BoxBlur])
        return image.filter(kind(radius))

    draw = random.Random(0)
    fused = assert_as_written(stage, [picture(draw, mode) for _ in range(400)])
    assert fused > 200 and blur.is_proven() if mode == "RGB" else not fused


on_x86 = pytest.mark.skipif(not system.has_avx2(), reason="these kernels need AVX2")


@on_x86
def test_the_hue_of_every_colour():
    assert colours.is_hue_proven()
    for part, factor in zip(
        np.arange(2**24, dtype=np.uint32).reshape(8, -1), np.linspace(-0.5, 0.5, 8), strict=True
    ):
        array = part.view(np.uint8).reshape(1024, -1, 4)
        expected = functional.adjust_hue(Image.fromarray(array[..., :3]), float(factor))
        assert np.array_equal(colours._turned(array, factor)[..., :3], expected)


@on_x86
@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_rotations_and_shears(name):
    assert affine.is_proven(resizing.FILTERS[name])
    draw, method = random.Random(0), InterpolationMode(name)
    images = [picture(draw, "RGB") for _ in range(40)]
    images += [image.resize((4, 3)).resize(image.size, Image.NEAREST) for image in images]  # flat
    timms = create_transform(48, True, auto_augment="rand-m9-n3-mstd0.5", interpolation=name)
    for stage in (
        v1.RandomAffine(40, (0.2, 0.3), (0.5, 2), 20, method, fill=77),
        v2.RandomRotation(180, method, expand=True),
        v1.RandAugment(4, interpolation=method),
        v2.TrivialAugmentWide(interpolation=method),
        timms,
    ):
        assert assert_as_written(stage, images) > 10


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_a_crop_that_pads_with_the_images_own_pixels(library, mode):
    stage = library.RandomCrop((28, 18), 4, padding_mode=mode)
    image = Image.frombytes("RGB", (10, 20), random.Random(0).randbytes(600))
    assert geometry.STAGES[type(stage).__module__, "RandomCrop"](
        stage, picture := geometry.Picture(image)
    )
    assert picture.image().tobytes() == stage(image).tobytes()


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", ["Resize", "RandomResizedCrop", "RandomCrop", "CenterCrop"])
def test_a_stage_with_its_defaults_has_a_kernel(library, name):
    stage, image = getattr(library, name)(8), Image.new("RGB", (20, 20))
    assert geometry.STAGES[type(stage).__module__, name](stage, geometry.Picture(image))


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("container", ["Compose", "RandomApply"])
def test_stages_within_stages_have_kernels_and_their_own_time(library, container, monkeypatch):
    now = [0]

    def blur(image):
        now[0] += 5
        return image

    monkeypatch.setattr(pipelines, "thread_time", lambda: now[0])
    stages = [library.ColorJitter(0.4), blur]
    inner = library.Compose(stages) if container == "Compose" else library.RandomApply(stages, 1.0)
    stage = LibraryStage(None, True)
    stage.pipelines.seconds = Counter()
    with stage.opened(NO_READS):
        library.Compose([inner])(Image.new("RGB", (9, 9)))
    assert list(stage.pipelines.known) == ["ColorJitter"] and inner.transforms is stages
    assert stage.pipelines.seconds[container] == 0 and stage.pipelines.seconds.total() == 5


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_colours_that_a_stage_of_the_users_adjusts(mode):
    def stage(image):
        name = random.choice(["brightness", "contrast", "saturation", "hue"])
        factor = random.choice([random.uniform(-0.6, 0.6), random.uniform(0, 3), 0.0, 1.0, 1, 1e9])
        adjusted = getattr(functional, f"adjust_{name}")(image, factor)
        return v1.ColorJitter(0.4, 0.4, 0.4, 0.1)(adjusted)

    draw = random.Random(0)
    fused = assert_as_written(stage, [picture(draw, mode) for _ in range(200)])
    assert (fused > 500) == (mode == "RGB")


def test_a_tensor_is_adjusted_by_the_library():
    image = torch.rand(3, 4, 4)
    with LibraryStage(None, True).opened(NO_READS):
        ours = functional.adjust_contrast(image, 1.5)
    assert torch.equal(ours, functional.adjust_contrast(image, 1.5))


def test_a_function_that_the_user_has_replaced_runs_as_written(monkeypatch):
    monkeypatch.setattr(functional, "adjust_hue", lambda image, by: image.rotate(180))
    assert not assert_as_written(v1.ColorJitter(hue=0.2), [picture(random.Random(0), "RGB")])


def test_small_and_grey_images_are_left_to_pillow(monkeypatch):
    monkeypatch.undo()
    images = [Image.new("RGB", (32, 32)), Image.new("L", (200, 200)), Image.new("RGB", (200, 200))]
    counts = [assert_as_written(lambda one: one.resize((24, 24)), [image]) for image in images]
    stage = LibraryStage(store := private_store(2**26), False)
    images[0].save(file := io.BytesIO(), "PNG")
    with stage.opened(NO_READS):
        Image.open(file).convert("L")
        assert not stage.answers.decoded
    assert counts == [0, 0, 1] and not store.header().counts["entries"]


def test_transforms_in_a_collate_fn_are_found():
    def collate(images):
        return [functional.to_tensor(image) for image in images]

    loader = torch.utils.data.DataLoader([Image.new("RGB", (9, 9))] * 64, 8, collate_fn=collate)
    costs = library_survey.measure(loader, frozenset({"fast_transforms"}), lambda: None)
    assert costs.found.kernels == ("to_tensor",)


def test_decoding_in_a_collate_fn_is_found(monkeypatch):
    monkeypatch.setattr(answers, "WORTH_A_HIT", (-1, 0))

    def encoded(number):
        Image.new("RGB", (200, 200 + number)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    def collate(files):
        return [np.array(Image.open(io.BytesIO(file))) for file in files]

    loader = torch.utils.data.DataLoader(list(map(encoded, range(64))), 8, collate_fn=collate)
    costs = library_survey.measure(loader, frozenset({"call_cache"}), lambda: None)
    assert costs.found.calls == ("Pillow's decoder",)


@pytest.mark.parametrize("library", [v1, v2])
def test_a_resize_to_the_same_size_gives_the_very_image(library, monkeypatch):
    monkeypatch.setattr(answers, "WORTH_A_HIT", (-1, 0))
    Image.new("RGB", (130, 120)).save(file := io.BytesIO(), "JPEG")
    pipeline, stage = (
        library.Compose([library.Resize(120)]),
        LibraryStage(private_store(2**22), True),
    )
    for _ in range(2):
        with stage.opened(NO_READS):
            assert pipeline(image := Image.open(io.BytesIO(file.getvalue()))) is image
