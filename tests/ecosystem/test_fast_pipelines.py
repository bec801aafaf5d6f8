"""Real pipelines are cut where their randomness begins, and give the stock batches."""

import numpy as np
import pytest
import torch
from fast_kit import HALF, Data, as_stock, decode
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from autotune.state.snapshot import Snapshot
from autotune.state.walk import ReadWalk
from kit import adaptive


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "class"
    folder.mkdir()
    for number in range(16):
        pixels = np.random.default_rng(number).integers(0, 256, (600, 800, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return sorted(map(str, folder.iterdir()))


def torchvision_steps(version):
    from torchvision import transforms
    from torchvision.transforms import v2

    t = v2 if version == 2 else transforms
    return t.Compose([t.Resize(40), t.RandomCrop(32), t.PILToTensor()])


@pytest.mark.parametrize("version", [1, 2])
def test_image_folder(files, version):
    from torchvision.datasets import ImageFolder

    root = files[0].rsplit("/", 2)[0]
    reads = as_stock(lambda: ImageFolder(root, torchvision_steps(version)), num_workers=2)
    assert reads.found.cut == "as it is before RandomCrop" and reads.hit_share > 0.6


def test_hugging_face(files):
    import datasets

    def make():
        steps = torchvision_steps(1)
        data = datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())
        return data.with_transform(lambda rows: {**rows, "pixels": list(map(steps, rows["image"]))})

    reads = as_stock(make, collate_fn=lambda rows: torch.stack([row["pixels"] for row in rows]))
    assert reads.found.cut == "as it is before RandomCrop" and reads.hit_share > 0.6


def test_albumentations(files, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as a

    class Photos(Dataset):
        def __init__(self):
            steps = [a.RandomCrop(32, 32), a.HorizontalFlip(), a.Normalize(), a.ToTensorV2()]
            self.transform = a.Compose(steps, seed=1)

        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            return self.transform(image=np.array(Image.open(files[index])))["image"], index

    for workers in (0, 2):
        reads = as_stock(Photos, num_workers=workers)
        assert reads.found.cut == "as it is before RandomCrop" and reads.hit_share > 0.6
    batches = iter(adaptive(DataLoader(Photos(), 4, num_workers=2), space="fast"))
    list(batches)
    clearance = batches._tuner.checks.clearance
    assert [finding.code for finding in clearance.findings] == ["shared-generator"]
    assert not clearance.doubts_the_reads and clearance.most_by_draws > 2


def test_a_label_in_a_data_frame_changes():
    import pandas

    class Framed(Data):
        def __init__(self):
            super().__init__()
            self.frame = pandas.DataFrame({"label": range(48), "name": "a"})

        def __getitem__(self, index):
            return decode(index), int(self.frame.iloc[index]["label"])

    def relabel(epoch, dataset):
        dataset.frame.loc[40, "label"] = epoch // 2

    assert as_stock(Framed, relabel, count=4, shuffle=False).hit_share == HALF


def test_a_generator_that_a_library_keeps_on_a_class():
    from monai.transforms import RandFlip, Randomizable

    def reseed(epoch, dataset):
        Randomizable.R.seed(epoch)

    reads = as_stock(
        lambda: Data(lambda x: x[None], RandFlip(0.1), lambda x: x.as_tensor()), reseed
    )
    assert reads.found.depth in (0, 1) and reads.hit_share > 0.6


def test_monai(files):
    from monai import data, transforms

    def make():
        steps = [
            transforms.LoadImaged("image", ensure_channel_first=True, reader="PILReader"),
            transforms.Resized("image", (40, 40)),
            transforms.RandFlipd("image", 0.5),
            transforms.RandGaussianNoised("image", 0.5),
        ]
        return data.Dataset(
            [{"image": file} for file in files], transforms.Compose(steps).set_random_state(1)
        )

    reads = as_stock(
        make, collate_fn=lambda rows: torch.stack([r["image"].as_tensor() for r in rows])
    )
    assert reads.found.cut == "as it is before RandFlipd" and reads.hit_share > 0.6


def test_the_return_type_of_tv_tensors_is_state():
    from torchvision import tv_tensors

    state = Snapshot(ReadWalk(DataLoader(range(4))))
    with tv_tensors.set_return_type("TVTensor"):
        assert state.changes()
