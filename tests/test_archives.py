"""Data that is read from its archives: ImageNet as it is distributed, WebDataset, and zip files."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from datafiles import grey, read, seen, tar_of, write, zip_of
from scipy.io import savemat

from ddlbench.core.errors import InputError
from ddlbench.worker import staging
from ddlbench.workloads.sources import imagesets

#: In the devkit's order, which is not the alphabetical one. An image's grey is its class's, plus 2
#: for each image before it.
GREY_OF_CLASS = {"n02119789": 120, "n01440764": 20, "n01443537": 70}
VAL_CLASSES = ["n01443537", "n02119789", "n01440764", "n02119789"]
TRAIN_LABELS = {20: 0, 22: 0, 70: 1, 72: 1, 120: 2, 122: 2}
VAL_LABELS = {200: 1, 202: 2, 204: 0, 206: 2}
VAL_IMAGES = {
    f"ILSVRC2012_val_{index + 1:08}.JPEG": grey(200 + 2 * index, "JPEG") for index in range(4)
}


def images_of(wordnet_id):
    level = GREY_OF_CLASS[wordnet_id]
    return {f"{wordnet_id}_{index}.JPEG": grey(level + 2 * index, "JPEG") for index in range(2)}


def devkit():
    fields = [("ILSVRC2012_ID", object), ("WNID", object), ("num_children", object)]
    rows = [(number, name, 0) for number, name in enumerate(GREY_OF_CLASS, start=1)]
    synsets = np.array([*rows, (1001, "n00001740", 3)], fields)[:, np.newaxis]
    meta = io.BytesIO()
    savemat(meta, {"synsets": synsets})
    folder = "ILSVRC2012_devkit_t12/data"
    truth = f"{folder}/ILSVRC2012_validation_ground_truth.txt"
    return tar_of({f"{folder}/meta.mat": meta.getvalue(), truth: b"3\n1\n2\n1\n"}, "w:gz")


def official():
    class_tars = {f"{name}.tar": tar_of(images_of(name)) for name in GREY_OF_CLASS}
    return {
        "ILSVRC2012_img_train.tar": tar_of(class_tars),
        "ILSVRC2012_img_val.tar": tar_of(VAL_IMAGES),
        "ILSVRC2012_devkit_t12.tar.gz": devkit(),
    }


def half_unpacked():
    files = {f"train/{name}.tar": tar_of(images_of(name)) for name in GREY_OF_CLASS}
    files |= {f"val/{name}": content for name, content in VAL_IMAGES.items()}
    return files | {"ILSVRC2012_devkit_t12.tar.gz": devkit()}


def kaggle():
    root = "ILSVRC/Data/CLS-LOC"
    files = {f"{root}/val/{name}": content for name, content in VAL_IMAGES.items()}
    for name in GREY_OF_CLASS:
        files |= {f"{root}/train/{name}/{file}": it for file, it in images_of(name).items()}
    rows = [
        f"ILSVRC2012_val_{number:08},{name} 1 2 3 4 {name} 5 6 7 8 \n"
        for number, name in enumerate(VAL_CLASSES, start=1)
    ]
    return files | {
        f"{root}/test/ILSVRC2012_test_00000001.JPEG": grey(255, "JPEG"),
        "ILSVRC/Annotations/CLS-LOC/val/ILSVRC2012_val_00000001.xml": "<annotation/>",
        "ILSVRC/ImageSets/CLS-LOC/val.txt": "ILSVRC2012_val_00000001 1",
        "LOC_val_solution.csv": "ImageId,PredictionString\n" + "".join(reversed(rows)),
        "LOC_train_solution.csv": "ImageId,PredictionString\n",
    }


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def labels_by_grey(result):
    return dict(zip(result.greys, result.y.tolist(), strict=True))


IMAGENET_LAYOUTS = {
    "official": lambda: under("imagenet", official()),
    "official, loose in data_dir": official,
    "half unpacked": lambda: under("ILSVRC2012", half_unpacked()),
    "kaggle": lambda: under("imagenet-object-localization-challenge", kaggle()),
    "kaggle, loose in data_dir": kaggle,
    "kaggle's zip": lambda: {"imagenet-object-localization-challenge.zip": zip_of(kaggle())},
}


@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS)
def test_imagenet_is_read_in_place_with_classes_in_the_order_of_their_ids(tmp_path, layout):
    write(tmp_path, IMAGENET_LAYOUTS[layout]())
    train, val = (read(tmp_path, "imagenet", training=it) for it in (True, False))
    assert (labels_by_grey(train), labels_by_grey(val)) == (TRAIN_LABELS, VAL_LABELS)
    assert val.x.shape == (4, 3, 224, 224) and "not the published imagenet" in val.notes
    stored = [path.read_bytes() for path in (tmp_path / "study").rglob("*") if path.is_file()]
    assert not any(b"JFIF" in content for content in stored)


@pytest.mark.parametrize("layout", ["official, loose in data_dir", "kaggle's zip"])
def test_staging_copies_the_archives_and_nothing_else(tmp_path, monkeypatch, layout):
    files = IMAGENET_LAYOUTS[layout]()
    write(tmp_path, files | {"thesis.pdf": "unrelated", "scratch/.keep": ""})
    data = read(tmp_path, "imagenet").data
    monkeypatch.setenv("DDLBENCH_JOB", "1")
    scratch = tmp_path / "scratch"
    staging.copy(data, tmp_path / "study", str(scratch))
    for name in files:
        (tmp_path / name).unlink()
    shutil.rmtree(tmp_path / "study")
    staged = staging.staged(data, str(scratch))
    assert labels_by_grey(seen(staged, tmp_path / "study", training=True)) == TRAIN_LABELS
    assert not list(scratch.rglob("thesis.pdf"))


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        ("ILSVRC2012_devkit_t12.tar.gz", None, "put ILSVRC2012_devkit_t12.tar.gz or Kaggle's"),
        ("ILSVRC2012_img_val.tar", None, "but not ILSVRC2012_img_val.tar"),
        ("ILSVRC2012_img_train.tar", None, "but not ILSVRC2012_img_train.tar"),
        ("ILSVRC2012_img_train.tar", 15_000, "ILSVRC2012_img_train.tar is truncated"),
    ],
)
def test_a_missing_or_cut_part_of_imagenet_is_named(tmp_path, name, kept, message):
    files = official()
    content = files.pop(name)
    write(tmp_path / "imagenet", files | ({name: content[:kept]} if kept else {}))
    with pytest.raises(InputError, match=message):
        read(tmp_path, "imagenet")


def shard(levels, extension="cls", label=lambda level: level % 3, mode="w"):
    """The keys restart in every shard, as they often do."""
    files = {}
    for key, level in enumerate(levels):
        files[f"{key:04}.png"] = grey(level)
        files[f"{key:04}.{extension}"] = str(label(level)).encode()
    return tar_of(files, mode)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ["pets-train-0002.tar", "pets-train-0010.tar", "pets-validation-00.tar"],
        ["train/2.tar", "train/10.tar", "test/0.tar"],
        ["train_0.tar.gz", "train_1.tar.gz", "val_0.tar.gz"],
    ],
)
def test_webdataset_shards(tmp_path, monkeypatch, names, streamed):
    if streamed:
        monkeypatch.setattr(imagesets, "DECODED_BYTES", 0)
    mode = "w:gz" if names[0].endswith("gz") else "w"
    parts = [range(4), range(4, 7), range(10, 14)]
    files = {name: shard(part, mode=mode) for name, part in zip(names, parts, strict=True)}
    write(tmp_path / "pets", files | {"_info.json": '{"name": "pets"}'})
    train, held_out = (read(tmp_path, "pets", training=it) for it in (True, False))
    assert (train.greys, train.y.tolist()) == ([0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 0, 1, 2, 0])
    assert (held_out.greys, held_out.y.tolist()) == ([10, 11, 12, 13], [1, 2, 0, 1])
    assert train.data.kind == ("files" if streamed else "arrays")


@pytest.mark.parametrize("entry", ["faces", "faces/00000.tar"])
def test_columns_names_a_key_of_the_json_files_in_a_shard(tmp_path, entry):
    def facts(level):
        return json.dumps({"label": "ab"[level % 2], "age": level + 0.5})

    # img2dataset leaves a table with the same keys beside each shard.
    write(
        tmp_path / "faces", {"00000.tar": shard(range(30), "json", facts), "00000.json": facts(0)}
    )
    classes = read(tmp_path, entry)
    assert classes.y.tolist() == [level % 2 for level in classes.greys]
    ages = read(tmp_path, entry, columns={"label": "age"})
    assert ages.y.tolist() == [[level + 0.5] for level in ages.greys]
    assert (ages.data.train, ages.data.held_out, ages.data.augment) == (27, 3, "none")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (shard(range(3), "txt"), r"0000.png in .*train-1.tar has no \.cls or \.json file"),
        (shard(range(3), label=lambda level: ""), r"0000.cls in .*train-1.tar is empty"),
        (shard(range(3))[:2048], "train-1.tar is truncated"),
        (tar_of({"7.cls": b"1"}), r"7.cls in .*train-1.tar: .* it needs one image"),
    ],
    ids=["no label", "empty label", "truncated", "no image"],
)
def test_a_faulty_shard_is_named(tmp_path, second, message):
    write(tmp_path / "set", {"train-0.tar": shard(range(30)), "train-1.tar": second})
    with pytest.raises(InputError, match=message):
        read(tmp_path, "set")


CLASS_FOLDERS = {
    f"pets/{split}/{name}/0.png": grey(level + shift)
    for split, shift in (("train", 0), ("val", 1))
    for name, level in (("cat", 10), ("dog", 20))
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_a_zip_of_class_folders_is_the_same_dataset(tmp_path, monkeypatch, method, streamed):
    if streamed:
        monkeypatch.setattr(imagesets, "DECODED_BYTES", 0)
    from_a_mac = CLASS_FOLDERS | {"__MACOSX/pets/val/cat/._0.png": b"not an image"}
    write(tmp_path, CLASS_FOLDERS | {"pets.zip": zip_of(from_a_mac, method)})
    packed = read(tmp_path, "pets.zip")
    assert labels_by_grey(packed) == {11: 0, 21: 1}
    assert packed.data.fingerprint == read(tmp_path, "pets").data.fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zip_of(CLASS_FOLDERS)[:-40], "pets.zip is truncated"),
        (zip_of({"../0.png": grey(0)}), "points outside"),
    ],
    ids=["truncated", "outside"],
)
def test_a_faulty_zip_is_named(tmp_path, content, message):
    write(tmp_path, {"pets.zip": content})
    with pytest.raises(InputError, match=message):
        read(tmp_path, "pets.zip")
