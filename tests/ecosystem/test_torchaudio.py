"""torchaudio's calls, which need TorchCodec and FFmpeg."""

import random
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from autotune.fast.calls import answers
from autotune.fast.calls.store_files import private_store
from autotune.fast.library_stage import LibraryStage
from autotune.state.trace import Inputs, Tracer
from autotune.state.walk import ReadWalk

decoders = pytest.importorskip("torchcodec.decoders")
torchaudio = pytest.importorskip("torchaudio")
NO_READS = SimpleNamespace(dataset=None, collate_fn=None)
NAMES = "a.flac", "b.wav", "c.mp3"


@pytest.fixture(autouse=True)
def sounds(monkeypatch, tmp_path):
    monkeypatch.setattr(answers, "WORTH_A_HIT", (-1, 0))
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        write(name, seed)
    time.sleep(0.03)  # a file is trusted once the clock has ticked


def write(name, seed):
    wave = torch.rand(1 + seed % 2, 40_000, generator=torch.Generator().manual_seed(seed))
    torchaudio.save(name, wave - 0.5, 16_000)


def resampled(name, rate, change=lambda wave: wave):
    wave, own = torchaudio.load(name)
    return torchaudio.functional.resample(change(wave), own, rate), rate


def through_a_module(name, **options):
    wave, own = torchaudio.load(name)
    return torchaudio.transforms.Resample(own, 11_025, **options)(wave), own


CALLS = [
    lambda name: torchaudio.load(name),
    lambda name: torchaudio.load(name, normalize=True, channels_first=False),
    lambda name: torchaudio.load(name, 100),
    lambda name: torchaudio.load(name, frame_offset=7, num_frames=900),
    partial(resampled, rate=8000),
    partial(resampled, rate=16_000),
    partial(resampled, rate=8000, change=lambda wave: wave.mean(0)),
    partial(resampled, rate=8000, change=lambda wave: wave.mul_(2).double()),
    through_a_module,
    partial(through_a_module, lowpass_filter_width=16),
]


def seen_and_spoilt(call, name):
    wave, rate = call(name)
    seen = wave.dtype, wave.shape, wave.stride(), wave.storage_offset(), wave.numpy().tobytes()
    wave.zero_()
    return *seen, type(rate), rate


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_calls_and_changes(seed):
    draw, stage = random.Random(seed), LibraryStage(private_store(2**28), False)
    for turn in range(150):
        name, call = draw.choice(NAMES), draw.choice(CALLS)
        if draw.random() < 0.05:
            write(name, turn)
        with stage.opened(NO_READS):
            answered = seen_and_spoilt(call, name)
        assert answered == seen_and_spoilt(call, name), (turn, name, CALLS.index(call))


@pytest.mark.parametrize("call", [partial(resampled, rate=8000), through_a_module])
def test_loading_and_resampling_are_answered_the_second_time(call):
    stage = LibraryStage(store := private_store(2**24), False)
    for _ in range(2):
        with stage.opened(NO_READS):
            call("a.flac")
    assert store.header().counts["new"] == store.header().counts["hits"] == 2


@pytest.mark.parametrize(
    "read", [lambda name: torchaudio.load(name), lambda name: decoders.AudioDecoder(name)]
)
def test_a_trace_hears_of_the_file(read):
    tracer = Tracer(ReadWalk(DataLoader([])), static_data=False)
    with tracer.opened(), tracer.tracing(inputs := Inputs()):
        read("a.flac")
    assert "a.flac" in inputs.files and not inputs.outside
