import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as transforms

from ddlbench.core.mesh import Share
from ddlbench.core.records import plain
from ddlbench.workloads import crops, images
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.catalog import DATASETS, learning_rate
from ddlbench.workloads.sources.imagefiles import ImageFiles, Split
from ddlbench.workloads.sources.prepare import prepare
from ddlbench.workloads.sources.tree import Folder

CPU = [torch.device("cpu")]
FACTORY = """
import random, torch
class Jittered(torch.utils.data.Dataset):
    def __len__(self): return 21
    def __getitem__(self, i): return torch.randn(3) + random.random() + i, i % 4
def make(): return Jittered(), Jittered()
"""


def stream(data, folder, share=None, seed=0, steps=5, size=7):
    batches = Batches(data, folder, True, size, share or Share(), seed)
    return list(batches.stream(steps, CPU, 1, torch.float32))


@pytest.fixture(params=["arrays", "noise", "jpeg", "factory"])
def data(request, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(23, 3, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x_train=x, y_train=np.arange(23), x_test=x, y_test=np.arange(23))
    (tmp_path / "own.py").write_text(FACTORY)
    entry, noise = {
        "arrays": (f"{tmp_path}/a.npz", None),
        "noise": ("cifar10", "noise"),
        "jpeg": ("imagenet", "jpeg"),
        "factory": (f"{tmp_path}/own.py:make", None),
    }[request.param]
    return prepare(entry, noise, tmp_path / "data", tmp_path)


def test_batches_are_the_same_at_any_worker_count(data, tmp_path):
    whole = stream(data, tmp_path)
    for share in (Share(0, 2), Share(1, 2), Share(2, 3), Share(1, 2, microbatches=3)):
        places = [place for microbatch in share.samples(7) for place in microbatch]
        for part, batch in zip(stream(data, tmp_path, share), whole, strict=True):
            assert torch.equal(part.inputs, batch.inputs[places])
            assert torch.equal(part.labels, batch.labels[places])
    assert len({batch.inputs.numpy().tobytes() for batch in whole}) == len(whole)
    assert not torch.equal(stream(data, tmp_path, seed=1)[0].inputs, whole[0].inputs)


@pytest.mark.parametrize("data", ["arrays"], indirect=True)
def test_an_epoch_repeats_nothing_and_drops_the_partial_batch(data, tmp_path):
    labels = torch.stack([batch.labels for batch in stream(data, tmp_path, steps=6)])
    first, second = labels.view(2, 21).tolist()
    assert len(set(first)) == len(set(second)) == 21 and first != second


@pytest.mark.parametrize("data", ["arrays"], indirect=True)
def test_pixels_are_normalised(data, tmp_path):
    (batch,) = stream(replace(data, augment="none"), tmp_path, steps=1, size=23)
    assert batch.inputs.mean(dim=(0, 2, 3)).abs().max() < 1e-3
    assert (batch.inputs.std(dim=(0, 2, 3)) - 1).abs().max() < 1e-2


@pytest.mark.parametrize("data", ["jpeg"], indirect=True)
def test_a_rank_that_needs_no_pixels_opens_no_file(data, tmp_path):
    expected = stream(data, tmp_path, steps=1)[0].labels
    for file in tmp_path.glob("data/synthetic/*/*.jpg"):
        file.write_text("spoilt")
    (batch,) = stream(data, tmp_path, Share(inputs=False), steps=1)
    assert batch.inputs is None and torch.equal(batch.labels, expected)
    with pytest.raises(ValueError, match=r"\d+\.jpg is not a readable image"):
        stream(data, tmp_path, steps=1)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(("count", "channels"), [(40, 3), (40, 1), (5, 4), (1, 3), (0, 3)])
def test_cropping_a_batch_equals_cropping_each_image(count, channels, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(crops, "with_numpy", crops.with_torch)
    batch = torch.randint(256, (count, 9, 11, channels), dtype=torch.uint8).permute(0, 3, 1, 2)
    draws = np.random.default_rng(0).random((count, 5))
    for image, draw, augmented in zip(batch, draws, crops.crop_and_flip(batch, draws), strict=True):
        crop = transforms.crop(transforms.pad(image, 4), int(draw[0] * 9), int(draw[1] * 9), 9, 11)
        assert torch.equal(augmented, transforms.hflip(crop) if draw[4] < 0.5 else crop)


@pytest.mark.parametrize(
    ("size", "share", "samples_at_once"),
    [(5, Share(1, 2), 16 * 2), (200, Share(labels=False), 3 * 200), (800, Share(), 800)],
)
def test_a_group_has_the_same_batches_and_at_most_two_mebibytes(
    size, share, samples_at_once, tmp_path
):
    data = replace(DATASETS["cifar10"], kind="noise", train=7 * size)
    expected = stream(data, tmp_path, share, steps=18, size=size)
    batches = Batches(data, tmp_path, True, size, share, 0)
    batches.reads_in_groups = True
    with mock.patch.object(batches.samples, "read", wraps=batches.samples.read) as read:
        for batch, alone in zip(batches.stream(18, CPU, 0, torch.float32), expected, strict=True):
            torch.testing.assert_close(vars(batch), vars(alone), rtol=0, atol=0)
    assert max(len(call.args[0]) for call in read.call_args_list) == samples_at_once


def test_evaluation_is_torchvisions_resize_and_centre_crop(tmp_path):
    image = (
        Image.effect_noise((12, 9), 90).resize((512, 384), Image.Resampling.BICUBIC).convert("RGB")
    )
    image.save(tmp_path / "a.png")
    pixels = images.pixels((tmp_path / "a.png").read_bytes(), "a", [3, 224, 224], "resized_crop")
    expected = transforms.pil_to_tensor(transforms.center_crop(transforms.resize(image, 256), 224))
    assert np.abs(pixels - expected.numpy().astype(int)).mean() < 2


def test_the_large_batch_schedule():
    config = SimpleNamespace(schedule="step", lr=0.1, peak_lr=0.8)
    rates = [learning_rate(config, 10 * epoch, 10, 900) for epoch in (0, 2.5, 5, 29, 30, 60, 80)]
    assert rates == pytest.approx([0.1, 0.45, 0.8, 0.8, 0.08, 0.008, 0.0008])


GROWTH = """
import sys, torch
from pathlib import Path
from ddlbench.core.mesh import Share
from ddlbench.core.data import Data
from ddlbench.worker.usage import peak_memory
from ddlbench.workloads.batches import Batches
cpu = torch.device("cpu")
before = peak_memory(cpu)
batches = Batches(Data(**{data!r}), Path({folder!r}), True, 8, Share(), 0)
assert all(batches[step][0].shape == (8, 3, 224, 224) for step in (0, 1, batches.per_epoch))
print(peak_memory(cpu) - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "noise"])
def test_a_dataset_of_imagenets_size_takes_a_rank_under_300_mb(tmp_path, kind):
    count, name = 1_300_000, "train/n01440764/n01440764_10026.JPEG"
    data = replace(DATASETS["imagenet"], kind=kind, train=count)
    if kind == "files":  # a full-sized index, whose entries all name one real file
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("RGB", (500, 375)).save(tmp_path / name)
        split = Split([name] * count, np.arange(count) % 1000, np.full((count, 2), -1))
        data = replace(
            data, source=ImageFiles(Folder(tmp_path), {"train": split}, data).save(tmp_path)
        )
    program = GROWTH.format(data=plain(data), folder=str(tmp_path))
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 300e6
