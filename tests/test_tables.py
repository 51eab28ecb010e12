"""Parquet, Arrow, CSV and JSON Lines, with numbers, images or text in their columns."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datafiles import grey, read, seen, write, zip_of
from pyarrow import parquet

from ddlbench.core.errors import InputError
from ddlbench.study.subjects import at_length
from ddlbench.workloads.sources import imagesets, text
from ddlbench.workloads.sources.prepare import prepare
from ddlbench.workloads.sources.tables import delimited

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "arrow": lambda frame, path: frame.to_feather(path),
}


def save(folder, suffix="csv", **splits):
    """Write a table for each split into the subfolder `set`. Without `val`, it is a copy."""
    (folder / "set").mkdir(exist_ok=True)
    for name, columns in ({"val": splits["train"]} | splits).items():
        if columns is not None:
            WRITERS[suffix](pd.DataFrame(columns), folder / "set" / f"{name}.{suffix}")


@pytest.mark.parametrize("suffix", WRITERS)
def test_numbers_and_categories(tmp_path, suffix):
    train = {
        "id": [7, 8, 9, 10],
        "slope": [0.5, -1.25, 2, 0],
        "city": ["Oslo", "Bern", "Oslo", "Bern"],
        "area": [100, 300, 100, 300],
        "target": [1.5, 2.5, 3.5, 4.5],
    }
    # Its columns are in another order, and it has a new city and one in another spelling.
    val = {"target": [9.5, 8], "area": [200, 500], "city": ["OSLO", "Rome"], "slope": [1, 3.0]}
    save(tmp_path, suffix, train=train, val=val)
    result = read(tmp_path, "set")
    # The training set's areas have the mean 200 and the deviation 100.
    assert result.x.tolist() == [[1, 0, 1, 0], [3, 0, 0, 3]]
    assert (result.y.tolist(), result.data.metric) == ([[9.5], [8]], "rmse")
    assert "the input is slope, city, area; the label is target; not used: id" in result.notes


def test_columns_chooses_the_inputs_and_several_targets(tmp_path):
    save(tmp_path, train={"a": [1, 2], "B b": [3, 4], "c": [5, 6], "d": [7, 8], "label": [0, 1]})
    columns = {"input": ["b_b", "a"], "label": ["d", "c"]}
    _, x, y = read(tmp_path, "set", columns=columns, objective="regression")
    assert (x.tolist(), y.tolist()) == ([[3, 1], [4, 2]], [[7, 5], [8, 6]])


def test_the_label_in_other_words_is_not_an_input(tmp_path):
    names = ["setosa", "virginica"] * 2
    save(tmp_path, train={"petal": [1, 2, 3, 4], "name": names, "target": [0, 1] * 2})
    assert read(tmp_path, "set").x.tolist() == [[1], [2], [3], [4]]


CLEAN = "width,height,label\n1.5,2,cat\n-0.25,3,dog\n4,0.125,cat\n1,1,dog\n2,2,cat\n3,3,dog\n"
AS_PEOPLE_SAVE_IT = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,\r\n",
    "european": CLEAN.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "Pets of 2024,,\n\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "".join(f'"{line}"\n'.replace(",", '","') for line in CLEAN.split()),
    "upper case": CLEAN.replace("label", "LABEL").replace("2,2,cat", "2,2,Cat"),
    "no header": CLEAN.partition("\n")[2],
    "numbers as names": CLEAN.replace("width,height", "400,450"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_csv_file_as_people_save_it(tmp_path, form):
    write(tmp_path / "set", dict.fromkeys(["train.csv", "test.csv"], AS_PEOPLE_SAVE_IT[form]))
    _, x, y = read(tmp_path, "set")
    assert x.tolist() == [[1.5, 2], [-0.25, 3], [4, 0.125], [1, 1], [2, 2], [3, 3]]
    assert y.tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-0.25", ""), 'line 3: column "width" is empty'),
        (CLEAN.replace("-0.25", "n/a"), 'line 3: column "width" has "n/a"'),
        (CLEAN.replace("-0.25", '"1,234"'), 'line 3: column "width" has "1,234"'),
        (CLEAN.replace("-0.25", "1,234"), "line 3 has 4 values, but the table has 3 columns"),
        (AS_PEOPLE_SAVE_IT["european"].replace("-0,25", "1.234"), 'line 3: "1.234" is ambiguous'),
        (CLEAN.replace("3,3,dog", '3,3,"dog'), "line 7: .*close the quote"),
        (CLEAN.replace("1,1,dog", "1,1,"), 'line 5: column "label" is empty'),
        (CLEAN + "Total,11.125,cat\n", "line 8 is a total"),
        (CLEAN.replace("width", "label"), 'two columns called "label"'),
        (CLEAN.replace("dog", "cat"), "only one class"),
        (CLEAN.replace("dog", "bär").encode("cp1252"), "save it as UTF-8"),
        ("a,b,c\n1,2,3\n4,5,6\n", "which column is the label. Its columns are a, b, c"),
        ("width,label\n", "has no rows"),
    ],
)
def test_a_faulty_or_ambiguous_csv_file_is_refused(tmp_path, content, message):
    write(tmp_path / "set", dict.fromkeys(["train.csv", "test.csv"], content))
    with pytest.raises(InputError, match=f"train.csv.*{message}"):
        read(tmp_path, "set")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1 and no more", "is truncated or damaged"),
        ("a.parquet", b"version https://git-lfs.example/spec/v1", "git lfs pull"),
        ("a.jsonl", b'{"x": 1, "label": 0}\n{"x": 2, "lab', "line 2: "),
        ("a.json", b'{"x": {"0": 1, "1": 2}, "label": {"0": 0, "1": 1}}', 'orient="records"'),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be unpacked"),
    ],
    ids=["cut parquet", "pointer", "cut line", "by column", "cut gzip"],
)
def test_a_damaged_table_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(write(tmp_path, {name: content}), name)


def test_a_misspelt_column_is_refused_with_the_real_ones(tmp_path):
    write(tmp_path, {"a.csv": CLEAN})
    with pytest.raises(InputError, match='no column "lable"; it has width, height, label'):
        read(tmp_path, "a.csv", columns={"label": "lable"})


def test_whole_numbers_that_could_be_classes_or_targets_need_an_objective(tmp_path):
    ages = np.repeat(np.arange(18, 48), 2)
    save(tmp_path, train={"x": ages / 10, "target": ages})
    with pytest.raises(
        InputError, match="30 different whole numbers, from 18 to 47; set objective"
    ):
        read(tmp_path, "set")
    assert (read(tmp_path, "set", objective="classification").y == ages - 18).all()
    assert (read(tmp_path, "set", objective="regression").y[:, 0] == ages).all()


def test_rows_keep_their_labels_across_batches_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CELLS", 21)
    rows = np.arange(100)
    shards = {
        f"part-{index}": {"x": part / 16, "label": part % 4}
        for index, part in enumerate(np.split(rows, [33]))
    }
    save(tmp_path, train=None, **shards)
    train, held_out = (read(tmp_path, "set", training=it) for it in (True, False))
    seen_rows = np.concatenate([train.x, held_out.x]).ravel() * 16
    assert sorted(seen_rows) == rows.tolist() and len(held_out.y) == 10
    assert (np.concatenate([train.y, held_out.y]) == seen_rows % 4).all()


def test_a_column_called_split(tmp_path):
    splits = ["train", "test", "train", "val", "val"]
    save(
        tmp_path, train={"x": [1, 2, 3, 4, 5], "split": splits, "label": [0, 0, 1, 1, 0]}, val=None
    )
    data, x, y = read(tmp_path, "set/train.csv")
    assert (data.train, x.tolist(), y.tolist()) == (2, [[4], [5]], [1, 0])


@pytest.mark.parametrize("entry", ["set", "set.zip"])
def test_kaggles_digits_whose_test_file_has_no_labels(tmp_path, entry):
    pixels = np.random.default_rng(0).integers(256, size=(20, 28, 28))
    pixels[:, 0, 0] = range(20)
    columns = {f"pixel{index}": values for index, values in enumerate(pixels.reshape(20, -1).T)}
    submission = {"ImageId": [1], "Label": [0]}
    train = {"label": np.arange(20) % 2, **columns}
    save(tmp_path, train=train, val=None, test=columns, sample_submission=submission)
    write(
        tmp_path, {"set.zip": zip_of({it.name: it.read_bytes() for it in tmp_path.glob("set/*")})}
    )
    result = read(tmp_path, entry)
    rows = result.x[:, 0, 0, 0]
    assert (result.x[:, 0] == pixels[rows]).all() and (result.y == rows % 2).all()
    assert result.data.train == 18 and "test.csv has no labels" in result.notes


def write_hugging_face_images(path, levels, labels):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel"}}
    table = pa.table(
        {
            "image_file_path": [f"/elsewhere/{level}.png" for level in levels],
            "image": [{"bytes": grey(level), "path": None} for level in levels],
            "label": labels,
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, row_group_size=2)


@pytest.mark.parametrize("streamed", [False, True])
def test_images_in_hugging_faces_parquet_files(tmp_path, monkeypatch, streamed):
    if streamed:
        monkeypatch.setattr(imagesets, "DECODED_BYTES", 0)
    folder = tmp_path / "set" / "data"
    write_hugging_face_images(folder / "train-00000-of-00003.parquet", [1, 2, 3], [0, -1, 1])
    write_hugging_face_images(folder / "train-00001-of-00003.parquet", [4, 5], [1, 0])
    write_hugging_face_images(folder / "validation-00000-of-00001.parquet", [6, 7], [1, 0])
    write_hugging_face_images(folder / "test-00000-of-00001.parquet", [8], [-1])
    train, held_out = (read(tmp_path, "set", training=it) for it in (True, False))
    assert (train.greys, train.y.tolist()) == ([1, 3, 4, 5], [0, 1, 1, 0])
    assert (held_out.greys, held_out.y.tolist()) == ([6, 7], [1, 0])
    assert "only 2 of the 3 shards" in train.notes


@pytest.mark.parametrize("entry", ["set", "set.zip"])
@pytest.mark.parametrize(
    ("header", "cell"), [("file", "{split}\\{n}.png"), ("file", "{n}.png"), ("id", "{n}")]
)
def test_a_table_that_names_image_files(tmp_path, entry, header, cell):
    files = {}
    for split, level in (("train", 10), ("val", 20)):
        rows = [f"{cell.format(split=split, n=n)},{name}" for n, name in ((2, "cat"), (1, "dog"))]
        files[f"{split}.csv"] = "\n".join([f"{header},breed", *rows])
        files |= {f"{split}/{n}.png": grey(level + n) for n in (1, 2)}
    write(tmp_path / "set", files)
    write(tmp_path, {"set.zip": zip_of(files)})
    result = read(tmp_path, entry)
    assert (result.greys, result.y.tolist()) == ([22, 21], [0, 1])


def test_the_images_that_a_table_names_are_watched_too(tmp_path):
    rows = [f"images/{n}.png,{n % 2}\n" for n in range(20)]
    write(tmp_path, {f"images/{n}.png": grey(n) for n in range(20)})
    write(tmp_path, {"list.csv": "path,label\n" + "".join(rows)})
    before = read(tmp_path, "list.csv").data
    write(tmp_path, {"images/3.png": grey(200, side=13)})
    assert read(tmp_path, "list.csv").data.fingerprint != before.fingerprint
    (tmp_path / "images/3.png").unlink()
    with pytest.raises(InputError, match=r"line 5: .* names images/3\.png, which does not exist"):
        read(tmp_path, "list.csv")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_texts_with_labels(tmp_path, suffix):
    train = {"review": ['good, "very" good,', 'good,\n"very" bad'], "sentiment": ["pos", "neg"]}
    val = {"review": ['"very" dull', "good,"], "sentiment": ["neg", "pos"]}
    save(tmp_path, suffix, train=train, val=val)
    data, x, y = read(tmp_path, "set")
    # After padding and the unknown word come the commonest word and the next commonest.
    assert (x.tolist(), y.tolist(), data.vocabulary) == ([[3, 1, 0], [2, 0, 0]], [0, 1], 4)
    assert seen(at_length(data, 1), tmp_path / "study").x.tolist() == [[3], [2]]


def test_a_tsv_file_with_no_header_and_stray_quotes(tmp_path):
    lines = 'ham\t"see you at six\nspam\twin it all now\nham\tsee "you" at home\n' * 2
    write(tmp_path / "set", {"train.tsv": lines, "dev.tsv": lines})
    result = read(tmp_path, "set", columns={"input": "2", "label": "1"})
    assert result.y.tolist() == [0, 1, 0] * 2 and result.x.shape == (6, 4)


WIKI = {
    "train": ["", " = Cats = \n", "", " The cat sat on the <unk> . \n", " The cat ran . \n"],
    "valid": [" The dog sat . \n", ""],
}


def as_text_file(lines):
    return "".join(line or " \n" for line in lines)


@pytest.mark.parametrize("form", ["parquet", "zip", "jsonl"])
def test_wikitext_gives_the_same_tokens_in_every_form(tmp_path, form):
    files = {f"wikitext-2/wiki.{name}.tokens": as_text_file(it) for name, it in WIKI.items()}
    write(tmp_path / "plain", files)
    data_dir = tmp_path / "other"
    if form == "zip":
        write(data_dir, {"wikitext-2-v1.zip": zip_of(files)})
    else:
        folder = data_dir / "wikitext" / "wikitext-2-v1"
        folder.mkdir(parents=True)
        for name, split in (("train", "train"), ("validation", "valid"), ("test", "train")):
            path = folder / f"{name}-00000-of-00001.{form}"
            WRITERS[form](pd.DataFrame({"text": WIKI[split]}), path)
    data = prepare("wikitext2", None, data_dir, None)
    # There are 14 and 4 words, and an end mark for each line. The last token is only a label.
    assert (data.kind, data.train, data.held_out) == ("tokens", 14 + 5 - 1, 4 + 2 - 1)
    assert data.fingerprint == prepare("wikitext2", None, tmp_path / "plain", None).fingerprint


@pytest.mark.parametrize("keys", [{"objective": "causal-lm"}, {"columns": {"input": "text"}}])
def test_a_labelled_text_can_be_used_for_language_modelling(tmp_path, keys):
    save(tmp_path, train={"text": ["a a b", "b a"], "label": [0, 1]})
    data, x, y = read(tmp_path, "set", **keys)
    assert data.metric == "perplexity"
    assert (x.ravel().tolist(), y.ravel().tolist()) == ([1, 1, 2, 3, 2, 1], [1, 2, 3, 2, 1, 3])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_token_ids_are_used_as_they_are(tmp_path, suffix):
    ids = [[901, 17, 5], [44, 999, 999]]
    tokens = {"input_ids": ids, "attention_mask": [[1, 1, 1], [1, 0, 0]]}
    save(tmp_path, suffix, train=tokens | {"label": [1, 0]})
    data, x, y = read(tmp_path, "set")
    assert (x.tolist(), y.tolist(), data.vocabulary) == ([[901, 17, 5], [44, 0, 0]], [1, 0], 902)

    save(tmp_path, suffix, train=tokens | {"labels": ids})
    data, x, y = read(tmp_path, "set")
    assert (x.ravel().tolist(), y.ravel().tolist()) == ([901, 17, 5], [17, 5, 44])
    assert (data.metric, data.classes) == ("perplexity", 902)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
def test_too_much_text_is_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    save(tmp_path, suffix, train={"text": ["the same words again"] * 100})
    with pytest.raises(InputError, match="over 1 GiB"):
        read(tmp_path, "set")
