"""Published layouts, 16-bit images, and the forms of .npz files."""

import gzip
import pickle
import struct
import zlib

import numpy as np
import pytest
from datafiles import encoded, grey, read, seen, tar_of, write, zip_of

from ddlbench.core.data import Model
from ddlbench.core.errors import InputError
from ddlbench.workloads import channels, usercode
from ddlbench.workloads.sources import imagesets
from ddlbench.workloads.sources.prepare import prepare


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(params=["decoded", "streamed"])
def either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(imagesets, "DECODED_BYTES", 0)


def in_class_folders(contents):
    """The first half of the images is class a. Both splits have them all."""
    return {
        f"set/{split}/{'ab'[2 * index // len(contents)]}/{index}.png": content
        for split in ("train", "val")
        for index, content in enumerate(contents)
    }


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_sensors_values_in_16_bit_files_read_as_in_8_bits(tmp_path, random, either_way, bits):
    pixels = random.integers(40, 256, (4, 9, 9), dtype=np.uint8)
    # One scale serves the whole dataset, so this image has to stay dim.
    pixels[0] //= 8
    deep = pixels.astype(np.uint16) * 2 ** (bits - 8)
    write(tmp_path, in_class_folders([encoded(image) for image in deep]))
    result = read(tmp_path, "set")
    assert (result.x[:, 0] == pixels).all()
    assert f"{2**bits - 1:,} as white" in result.notes


def test_16_bit_images_with_an_offset_keep_their_contrast(tmp_path, random, either_way):
    pixels = random.integers(200, size=(4, 9, 9))
    pixels[:, 0, 0] = 0
    write(tmp_path, in_class_folders([encoded(it) for it in (pixels + 32768).astype(np.uint16)]))
    assert (read(tmp_path, "set").x[:, 0] == pixels).all()


def test_a_hot_pixel_does_not_darken_the_dataset(tmp_path, random):
    pixels = random.integers(1, 256, (4, 30, 30), dtype=np.uint16)
    pixels[0, 0, 0] = 65535
    write(tmp_path, in_class_folders([encoded(image) for image in pixels]))
    assert (read(tmp_path, "set").x[:, 0] == pixels.clip(0, 255)).all()


def deep_colour_png(values):
    """Pillow cannot write 16 bits for each colour."""
    height, width, _ = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def test_16_bit_colour(tmp_path, random, either_way):
    values = random.integers(1024, size=(4, 9, 9, 3))
    write(tmp_path, in_class_folders([deep_colour_png(image) for image in values]))
    assert (read(tmp_path, "set").x == values.transpose(0, 3, 1, 2) // 4).all()


@pytest.mark.parametrize("entry", ["cifar-100-python", "cifar-100-python.tar.gz"])
def test_cifar_100(tmp_path, random, entry):
    pixels = random.integers(256, size=(6, 3072), dtype=np.uint8)
    batch = {b"data": pixels, b"fine_labels": [5, 4, 3, 2, 1, 0], b"coarse_labels": [1, 0] * 3}
    files = {f"cifar-100-python/{name}": pickle.dumps(batch, 2) for name in ("train", "test")}
    write(tmp_path, files | {"cifar-100-python.tar.gz": tar_of(files, "w:gz")})
    _, x, y = read(tmp_path, entry)
    assert (x.reshape(6, -1) == pixels).all() and y.tolist() == [5, 4, 3, 2, 1, 0]
    assert read(tmp_path, entry, columns={"label": "coarse_labels"}).y.tolist() == [1, 0] * 3


def idx_set(prefix, pixels, labels):
    def idx(values):
        sizes = b"".join(size.to_bytes(4, "big") for size in values.shape)
        return gzip.compress(b"\0\0\x08" + bytes([values.ndim]) + sizes + values.tobytes())

    return {
        f"{prefix}-{split}-{part}-ubyte.gz": idx(np.array(values, np.uint8))
        for split in ("train", "test")
        for part, values in (("images-idx3", pixels), ("labels-idx1", labels))
    }


def test_emnist_is_turned_upright_and_one_of_its_sets_is_chosen(tmp_path, random):
    pixels = random.integers(256, size=(3, 28, 28))
    write(tmp_path / "emnist", idx_set("emnist-letters", pixels, [3, 1, 2]))
    letters = read(tmp_path, "emnist")
    assert (letters.x[:, 0] == pixels.swapaxes(1, 2)).all() and letters.y.tolist() == [2, 0, 1]

    write(tmp_path / "emnist", idx_set("emnist-digits", pixels, [0, 1, 0]))
    with pytest.raises(InputError, match="emnist-digits, emnist-letters"):
        read(tmp_path, "emnist")
    assert read(tmp_path, "emnist/emnist-digits-train-images-idx3-ubyte.gz").y.tolist() == [0, 1, 0]


@pytest.mark.parametrize("entry", ["tiny", "tiny.zip"])
def test_tiny_imagenet_takes_its_held_out_classes_from_the_annotations(tmp_path, entry):
    files = {
        "tiny/train/n02/images/n02_0.JPEG": grey(20),
        "tiny/train/n02/n02_boxes.txt": "n02_0.JPEG 0 0 9 9",
        "tiny/train/n01/images/n01_0.JPEG": grey(10),
        "tiny/val/images/val_0.JPEG": grey(21),
        "tiny/val/images/val_1.JPEG": grey(11),
        "tiny/val/val_annotations.txt": "val_0.JPEG\tn02\t0\t0\t9\t9\r\nval_1.JPEG\tn01",
        "tiny/test/images/test_0.JPEG": grey(99),
    }
    write(tmp_path, files | {"tiny.zip": zip_of(files)})
    for training, expected in ((True, {10: 0, 20: 1}), (False, {11: 0, 21: 1})):
        result = read(tmp_path, entry, training=training)
        assert dict(zip(result.greys, result.y, strict=True)) == expected


def test_medmnists_names(tmp_path, random):
    x = random.integers(256, size=(12, 28, 28, 3), dtype=np.uint8)
    y = np.array([[0], [1], [1]] * 4, np.uint8)
    parts = {"train": slice(6), "val": slice(6, 8), "test": slice(8, 12)}
    arrays = {f"{split}_images": x[part] for split, part in parts.items()}
    arrays |= {f"{split}_labels": y[part] for split, part in parts.items()}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    result = read(tmp_path, "a.npz")
    assert (result.x == x[8:].transpose(0, 3, 1, 2)).all() and result.y.tolist() == [1, 0, 1, 1]
    assert "not used: val_images, val_labels" in result.notes


CONVOLUTIONS = """
from torch import nn

class Permuted(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))

def usual(shape, classes):
    return nn.Conv2d(shape[0], classes, 3)

def for_channels_last(shape, classes):
    return Permuted(shape[2], classes, 3)
"""


@pytest.mark.parametrize(
    ("model", "is_moved"), [("resnet20", True), ("usual", True), ("for_channels_last", False)]
)
def test_channels_last_floats_reach_a_model_as_it_expects_them(tmp_path, random, model, is_moved):
    x = random.random((4, 9, 8, 3), dtype=np.float32)
    np.savez(tmp_path / "a.npz", x_train=x, y_train=[0, 1] * 2, x_test=x, y_test=[0, 1] * 2)
    write(tmp_path, {"net.py": CONVOLUTIONS})
    code = None if model == "resnet20" else usercode.locate(f"{tmp_path}/net.py:{model}")
    data = channels.arranged_for(Model(model, code), read(tmp_path, "a.npz").data)
    result = seen(data, tmp_path / "study")
    assert np.array_equal(result.x, x.transpose(0, 3, 1, 2) if is_moved else x)
    assert ("as 3x9x8" in result.notes) == is_moved


def save_twice(path, x, y):
    np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([0, 1, 2], [0, 1, 2]),
        ([0, 1, 255], [0, 1, -100]),
        ([0, 1, -1], [0, 1, -100]),
        ([0, 255, 255], [0, 1, 1]),
        ([0, 128, 255], [0, 1, 2]),
        ([0.0, 1.0, 1.0], [0, 1, 1]),
        ([False, True, True], [0, 1, 1]),
    ],
)
@pytest.mark.parametrize("shape", [(4, 6, 7), (4, 1, 6, 7), (4, 6, 7, 1)])
def test_masks(tmp_path, random, stored, expected, shape):
    choices = random.integers(3, size=(4, 6, 7))
    x = random.integers(256, size=(4, 6, 7, 3), dtype=np.uint8)
    save_twice(tmp_path / "a.npz", x, np.array(stored)[choices].reshape(shape))
    data, _, y = read(tmp_path, "a.npz")
    assert y.dtype == np.int64 and (y == np.array(expected)[choices]).all()
    assert (data.label_shape, data.classes, data.augment) == ([6, 7], max(expected) + 1, "none")


def test_one_hot_masks(tmp_path, random):
    masks = random.integers(3, size=(4, 6, 7))
    save_twice(tmp_path / "a.npz", random.random((4, 2, 6, 7)), np.eye(3)[masks])
    assert (read(tmp_path, "a.npz").y == masks).all()


@pytest.mark.parametrize(("shape", "count"), [((5,), 1), ((5, 1), 1), ((5, 3), 3)])
def test_fractions_are_targets_for_regression(tmp_path, random, shape, count):
    targets = random.normal(size=shape)
    save_twice(tmp_path / "a.npz", random.random((5, 2)), targets)
    data, _, y = read(tmp_path, "a.npz")
    assert np.array_equal(y, targets.astype(np.float32).reshape(5, count))
    assert (data.metric, data.higher_is_better) == ("rmse", False)
    assert (data.label_shape, data.classes) == ([count], count)


def test_whole_numbers_are_classes_unless_the_objective_says_otherwise(tmp_path, random):
    ages = np.repeat(np.arange(18, 48), 2)
    save_twice(tmp_path / "a.npz", random.random((60, 2)), ages)
    as_classes = read(tmp_path, "a.npz")
    assert as_classes.data.classes == 30 and "set objective: regression" in as_classes.notes
    assert (read(tmp_path, "a.npz", objective="regression").y[:, 0] == ages).all()


def test_whole_numbers_that_never_repeat_are_targets(tmp_path, random):
    x, prices = random.random((40, 2)), np.arange(40) * 1013
    np.savez(tmp_path / "a.npz", trainX=x[:30], trainY=prices[:30], testX=x[30:], testY=prices[30:])
    assert (read(tmp_path, "a.npz").y[:, 0] == prices[30:]).all()


@pytest.mark.parametrize(
    ("labels", "objective", "message"),
    [
        (np.arange(4 * 25).reshape(4, 5, 5) % 2, None, r"masks of shape \(5, 5\) do not fit"),
        (np.tri(4, 5), None, "set objective: regression"),
        (np.tri(4, 5), "classification", "Several classes at once need a dataset factory"),
        ([0.5, 1, 2, 3], "classification", "fractions"),
        (list("abab"), "regression", "regression needs numbers"),
        ([0, 1, 0, 1], "causal-lm", "is data for classification, not for causal-lm"),
    ],
)
def test_labels_that_do_not_suit_are_refused(tmp_path, labels, objective, message):
    save_twice(tmp_path / "a.npz", np.ones((4, 3, 8, 8)), labels)
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.npz", objective=objective)


def test_without_splits_a_tenth_of_each_class_is_held_out(tmp_path):
    labels = np.repeat([0, 1, 2], [50, 30, 20])
    np.savez(tmp_path / "a.npz", X=np.arange(100.0)[:, np.newaxis], y=labels)
    train, held_out = (read(tmp_path, "a.npz", training=it) for it in (True, False))
    assert np.bincount(held_out.y).tolist() == [5, 3, 2]
    rows = np.concatenate([train.x, held_out.x]).ravel().astype(int)
    assert sorted(rows) == list(range(100))
    assert (labels[rows] == np.concatenate([train.y, held_out.y])).all()


def test_columns_chooses_among_the_arrays(tmp_path, random):
    arrays = {
        "scan": random.random((4, 6, 6)),
        "y": [0, 1, 0, 1],
        "organ": np.tri(6)[None].repeat(4, 0),
    }
    splits = ("train", "test")
    np.savez(
        tmp_path / "a.npz", **{f"{name}_{it}": arrays[name] for name in arrays for it in splits}
    )
    result = read(tmp_path, "a.npz", columns={"input": "scan", "label": "organ"})
    assert (result.y == arrays["organ"]).all()
    with pytest.raises(InputError, match="lacks liver_train, liver_test; it has scan_train"):
        read(tmp_path, "a.npz", columns={"input": "scan", "label": "liver"})


@pytest.mark.parametrize("kind", ["noise", "jpeg"])
def test_synthetic_data_has_labels_of_the_same_form(tmp_path, random, kind):
    x = random.integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    save_twice(tmp_path / "masks.npz", x, random.integers(3, size=(6, 8, 8)))
    save_twice(tmp_path / "targets.npz", x, random.random((6, 2)))
    masks, targets = (
        seen(prepare(str(tmp_path / name), kind, tmp_path, tmp_path), tmp_path, training=True).y
        for name in ("masks.npz", "targets.npz")
    )
    assert (masks.shape, masks.dtype, set(masks.ravel())) == ((6, 8, 8), np.int64, {0, 1, 2})
    assert (targets.shape, targets.dtype, len(set(targets.ravel()))) == ((6, 2), np.float32, 12)
