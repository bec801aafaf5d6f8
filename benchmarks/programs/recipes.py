"""Seven public training scripts: the data that each is given, and its command line.

A recipe gets the folder of the checkouts, and runs in an empty one. It leaves the script's
loaders at their defaults.
"""

from __future__ import annotations

import json
import random
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jobs import digit_folder, photo_folder, written

EPOCHS, SIZE = 10, (500, 375)
TRAINING, VALIDATION = 1280, 256


class Command(NamedTuple):
    line: str
    path: Path | None = None  # to import from


def _image_folders() -> Path:
    def write(folder: Path) -> None:
        for name, count in (("train", TRAINING), ("val", VALIDATION)):
            source, marker = photo_folder(count, SIZE), shutil.ignore_patterns("complete")
            shutil.copytree(source, folder / name, ignore=marker, dirs_exist_ok=True)

    return written("image-folders", write)


def timm(checkouts: Path) -> Command:
    return Command(
        f"{checkouts}/pytorch-image-models/train.py --data-dir {_image_folders()} --val-split val"
        " --model vit_tiny_patch16_224 --num-classes 6 --device cpu --batch-size 32"
        f" --model-kwargs patch_size=32 embed_dim=12 depth=1 --epochs {EPOCHS}"
    )


def vision(checkouts: Path) -> Command:
    return Command(
        f"{checkouts}/vision/references/classification/train.py --data-path {_image_folders()}"
        f" --model tiny --device cpu --lr 0.001 --epochs {EPOCHS}"
    )


def transformers(checkouts: Path) -> Command:
    def write(folder: Path) -> None:
        from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

        sizes = {"hidden_size": 12, "intermediate_size": 12, "num_attention_heads": 1}
        config = ViTConfig(patch_size=32, num_hidden_layers=1, num_labels=6, **sizes)
        ViTForImageClassification(config).save_pretrained(folder)
        ViTImageProcessor().save_pretrained(folder)

    data = _image_folders()
    return Command(
        f"{checkouts}/transformers/examples/pytorch/image-classification"
        f"/run_image_classification.py --train_dir {data}/train --validation_dir {data}/val"
        f" --model_name_or_path {written('vit', write)} --output_dir out --do_train --do_eval"
        " --remove_unused_columns False --eval_strategy epoch --per_device_train_batch_size 32"
        f" --per_device_eval_batch_size 32 --num_train_epochs {EPOCHS}"
    )


def open_clip(checkouts: Path) -> Command:
    def write(folder: Path) -> None:
        for part in ("train", "val"):
            photos = sorted((_image_folders() / part).glob("*/*.jpg"))
            for shard in range(8):
                with tarfile.open(folder / f"{part}{shard}.tar", "w") as archive:
                    for photo in photos[shard::8]:
                        (folder / "caption").write_text(f"a photo of {photo.parent.name}")
                        archive.add(photo, photo.name)
                        archive.add(folder / "caption", f"{photo.stem}.txt")

    tower = {"width": 8, "layers": 1}
    model = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 224, "patch_size": 32, "head_width": 8, **tower},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "heads": 1, **tower},
    }
    Path("tiny.json").write_text(json.dumps(model))
    data = written("captions", write)
    return Command(
        f"open_clip_train.main --model tiny --device cpu --precision fp32 --batch-size 32"
        f" --train-data {data}/train{{0..7}}.tar --train-num-samples {TRAINING}"
        f" --val-data {data}/val{{0..7}}.tar --val-num-samples {VALIDATION} --epochs {EPOCHS}",
        checkouts / "open_clip/src",
    )


def ultralytics(checkouts: Path) -> Command:
    """It is installed from PyPI, and used as its documentation shows."""

    def write(folder: Path) -> None:
        draw = random.Random(0)
        for part, count in (("train", 320), ("val", 32)):
            for kind in ("images", "labels"):
                (folder / kind / part).mkdir(parents=True, exist_ok=True)
            for photo in photo_folder(count, (1280, 960)).glob("*/*.jpg"):
                shutil.copy(photo, folder / "images" / part)
                box = " ".join(f"{draw.uniform(0.3, 0.6):.3f}" for _ in range(4))
                (folder / "labels" / part / f"{photo.stem}.txt").write_text(f"0 {box}\n")

    data = {"path": str(written("boxes", write)), "train": "images/train", "val": "images/val"}
    Path("data.yaml").write_text(json.dumps({**data, "names": ["thing"]}))
    layers = {"backbone": [[-1, 1, "Conv", [8, 1, 32]]], "head": [[[0], 1, "Detect", ["nc"]]]}
    Path("tiny.yaml").write_text(json.dumps({"nc": 1, **layers}))
    Path("train.py").write_text(
        "from ultralytics import YOLO\n"
        f"YOLO('tiny.yaml').train(data='data.yaml', epochs={EPOCHS}, imgsz=320, device='cpu',"
        " amp=False, plots=False, close_mosaic=2, project='out')\n"
    )
    return Command("train.py")


def lightning(checkouts: Path) -> Command:
    return Command(
        f"{checkouts}/lightning-hydra-template/src/train.py seed=0 trainer.max_epochs={EPOCHS}"
        f" paths.data_dir={digit_folder(24_000, 4000)} paths.log_dir={Path.cwd()}"
        " data.train_val_test_split=[24000,2000,2000] test=False"
        " model.net.lin1_size=8 model.net.lin2_size=8 model.net.lin3_size=8"
    )


def speech(checkouts: Path) -> Command:
    def write(folder: Path) -> None:
        import sentencepiece
        import soundfile

        draw, texts = np.random.default_rng(0), []
        words = ["".join(draw.choice(list("abcdefghijklmnop"), 5)) for _ in range(3000)]
        parts = dict.fromkeys(("train-clean-360", "train-clean-100", "train-other-500"), 128)
        for part, count in (parts | {"dev-clean": 16, "dev-other": 16}).items():
            chapter, lines = folder / "LibriSpeech" / part / "1" / "1", []
            chapter.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                seconds = draw.uniform(4, 16)
                noise = draw.normal(0, 0.05, int(16_000 * seconds))
                soundfile.write(chapter / f"1-1-{number:04}.flac", noise, 16_000)
                texts.append(" ".join(draw.choice(words, int(2.5 * seconds))))
                lines.append(f"1-1-{number:04} {texts[-1]}\n")
            (chapter / "1-1.trans.txt").write_text("".join(lines))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_prefix=folder / "pieces", vocab_size=1023
        )

    recipe = checkouts / "audio/examples/asr/librispeech_conformer_rnnt"
    data = written("librispeech", write)
    return Command(
        f"{recipe}/train.py --librispeech-path {data} --sp-model-path {data}/pieces.model"
        f" --global-stats-path {recipe}/global_stats.json --nodes 1 --gpus 1 --epochs {EPOCHS}"
    )


RECIPES: dict[str, Callable[[Path], Command]] = {
    recipe.__name__: recipe
    for recipe in (timm, transformers, open_clip, vision, ultralytics, lightning, speech)
}
