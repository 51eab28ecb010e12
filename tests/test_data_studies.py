"""Whole studies on each form of data. Their scores are computed again from the saved weights."""

import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from datafiles import encoded, tar_of, write
from helpers import benchmark, ddlbench, write_study

from ddlbench.workloads.sources import imagesets

pytestmark = pytest.mark.slow

KEYS = {"device": "cpu", "repeats": 1, "breakdown": False, "save_weights": True, "workers": 2}
BOTH = {"implementations": ["pytorch", "ddp"], **KEYS}
MODELS = """
from torch import nn

def linear(shape, outputs):
    return nn.Linear(shape[0], outputs)

def flat(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1] * shape[2], classes))

def per_pixel(shape, classes):
    return nn.Conv2d(shape[0], classes, 1)

def bag_of_words(shape, classes):
    return nn.EmbeddingBag(100, classes, mode="sum", padding_idx=0)
"""


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def models(tmp_path):
    return write(tmp_path, {"net.py": MODELS}) / "net.py"


def run(folder, **keys):
    rows = benchmark(folder / "out", **keys)
    assert {(row["status"], row["reason"] or None) for row in rows} == {("ok", None)}
    assert all(row["verified"] for row in rows if row["implementation"] == "ddp")
    return rows


def weights_of(folder, row):
    return torch.load(folder / "out" / "runs" / row["run_id"] / "weights.pt")


def half_lit(random, label):
    """A dim image whose class is its brighter half."""
    pixels = random.integers(40, 100, (16, 16))
    pixels[8 * label : 8 * label + 8] += 110
    return pixels


def test_dim_16_bit_images_train_exactly_as_in_8_bits(tmp_path, random):
    for split, count in (("train", 64), ("val", 20)):
        for index in range(count):
            pixels = half_lit(random, index % 2)
            for name, kind in (("deep", np.uint16), ("bytes", np.uint8)):
                path = f"{name}/{split}/{index % 2}/{index}.png"
                write(tmp_path, {path: encoded(pixels.astype(kind))})
    datasets = [str(tmp_path / "deep"), str(tmp_path / "bytes")]
    rows = run(tmp_path, datasets=datasets, batch_size=32, lr=0.05, epochs=6, **KEYS)
    assert [row["accuracy"] for row in rows] == [1, 1]
    torch.testing.assert_close(*(weights_of(tmp_path, row) for row in rows), rtol=0, atol=0)


def test_regression_on_a_csv_file(tmp_path, random, models):
    table = pd.DataFrame(
        {"rain": random.normal(size=77), "soil": random.choice(["clay", "sand"], 77)}
    )
    table["crop"] = 2 * table.rain + (table.soil == "sand") + random.normal(0, 0.1, 77)
    train, test = table[:48], table[48:]
    write(tmp_path, {"farm/train.csv": train.to_csv(), "farm/test.csv": test.to_csv()})
    keys = {"datasets": str(tmp_path / "farm"), "columns": {"label": "crop"}}
    rows = run(
        tmp_path, models=f"{models}:linear", batch_size=16, lr=0.05, epochs=20, **keys, **BOTH
    )
    for row in rows:
        weights = weights_of(tmp_path, row)
        inputs = np.column_stack([test.rain, test.soil == "clay", test.soil == "sand"])
        predictions = inputs @ weights["weight"][0].numpy() + weights["bias"].item()
        rmse = np.sqrt(((predictions - test.crop) ** 2).mean())
        assert (row["metric"], row["score"]) == ("rmse", pytest.approx(rmse, rel=1e-4))
        assert rmse < 0.2


def test_texts_with_labels(tmp_path, random, models):
    def review(label):
        filler = random.choice(["the", "film", "was", "so"], random.integers(1, 7))
        return " ".join([*filler, ["dull", "great"][label]])

    labels = random.integers(2, size=130)
    table = pd.DataFrame({"text": map(review, labels), "label": labels})
    table.to_parquet(tmp_path / "reviews.parquet")
    keys = {"datasets": str(tmp_path / "reviews.parquet"), "models": f"{models}:bag_of_words"}
    rows = run(tmp_path, lr=0.1, epochs=8, **keys, **BOTH)
    assert [(row["accuracy"], row["eval_samples"]) for row in rows] == [(1, 13)] * 2


def test_masks_whose_void_pixels_do_not_count(tmp_path, random, models):
    x = random.normal(size=(45, 3, 6, 5)).astype(np.float32)
    masks = (x + random.normal(0, 0.5, x.shape)).argmax(axis=1).astype(np.uint8)
    # Each mask has another share of void pixels.
    masks[random.random(masks.shape) < random.random((45, 1, 1))] = 255
    arrays = {"x_train": x[:32], "y_train": masks[:32], "x_test": x[32:], "y_test": masks[32:]}
    np.savez(tmp_path / "scans.npz", **arrays)
    keys = {"datasets": str(tmp_path / "scans.npz"), "models": f"{models}:per_pixel"}
    rows = run(tmp_path, batch_size=8, lr=0.1, epochs=5, **keys, **BOTH)
    for row in rows:
        model = runpy.run_path(str(models))["per_pixel"]((3, 6, 5), 3)
        model.load_state_dict(weights_of(tmp_path, row))
        is_right = model(torch.from_numpy(x[32:])).argmax(dim=1).numpy() == masks[32:]
        assert row["accuracy"] == pytest.approx(is_right[masks[32:] != 255].mean())
        assert row["accuracy"] > 0.6
    torch.testing.assert_close(*(weights_of(tmp_path, row) for row in rows))


def test_streaming_from_webdataset_shards(tmp_path, random, models, monkeypatch):
    monkeypatch.setattr(imagesets, "DECODED_BYTES", 0)
    for name in ("train-0", "train-1", "val-0"):
        files = {}
        for key, label in enumerate(random.integers(2, size=17)):
            files[f"{key}.jpg"] = encoded(half_lit(random, label).astype(np.uint8), "JPEG")
            files[f"{key}.cls"] = b"%d" % label
        write(tmp_path, {f"shards/{name}.tar": tar_of(files)})
    keys = {"datasets": str(tmp_path / "shards"), "models": f"{models}:flat"}
    rows = run(tmp_path, batch_size=8, epochs=4, **keys, **BOTH)
    assert [(row["accuracy"], row["eval_samples"]) for row in rows] == [(1, 17)] * 2
    assert not list((tmp_path / "out").rglob("x_train.npy"))


def test_set_takes_a_comma_list_of_factories_and_the_plan_shows_what_applies(tmp_path, models):
    rows = [f"{index / 10},{index % 7},{index / 4}\n" for index in range(40)]
    write(tmp_path, {"a.csv": "p,q,r\n" + "".join(rows)})
    write(tmp_path, {"other.py": MODELS.replace("def linear", "def second")})
    write_study(tmp_path / "study.yaml", datasets="a.csv", lr=0.25, batch_size=12, **KEYS)
    changes = ["models=net.py:linear,other.py:second", "columns={label: r}", "momentum=0"]
    plan = ddlbench("plan", "study.yaml", "--set", *changes, cwd=tmp_path)
    assert plan.returncode == 0, plan.stderr
    assert "sgd, batch 12, lr 0.25, momentum 0, weight decay 0" in plan.stdout
    assert "the input is p, q; the label is r" in plan.stdout
    runs = [line.split()[1] for line in plan.stdout.splitlines() if line.startswith("pytorch ")]
    assert runs == ["net.py:linear", "other.py:second"]
