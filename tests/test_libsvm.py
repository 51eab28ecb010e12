"""LIBSVM files, as they are published and as people save them."""

import bz2
import gzip
import lzma
import tracemalloc

import numpy as np
import pytest
from datafiles import read, tar_of, write, zip_of
from sklearn.datasets import dump_svmlight_file

from ddlbench.core.errors import InputError, MissingData
from ddlbench.workloads.sources import libsvm
from ddlbench.workloads.sources.libsvm import dataset, parsing
from ddlbench.workloads.sources.prepare import prepare

TRAIN = "+1 1:0.5 3:-2 \n-1 2:1e-1\n+1\n-1 1:4 2:25 3:6\n"
TEST = "-1 2:7\n+1 1:8\n"
X_TRAIN = np.float32([[0.5, 0, -2], [0, 0.1, 0], [0, 0, 0], [4, 25, 6]]).tolist()
X_TEST = [[0, 7, 0], [8, 0, 0]]
PROSE = "John 3:16\nThe train leaves at 12:30, and # it is late.\n1 2 3 go\n" * 20


def check(folder, entry):
    train, test = read(folder, entry, training=True), read(folder, entry)
    assert (train.x.tolist(), train.y.tolist()) == (X_TRAIN, [1, 0, 1, 0])
    assert (test.x.tolist(), test.y.tolist()) == (X_TEST, [0, 1])


def packed(name, text):
    packers = {"gz": gzip, "bz2": bz2, "xz": lzma}
    packer = packers.get(name.rpartition(".")[2])
    return packer.compress(text.encode()) if packer else text


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("a9a", "a9a.t"),
        ("a9a.txt", "a9a.t"),
        ("a9a.bz2", "a9a.t.xz"),
        ("train.txt", "test.txt"),
        ("train.txt.gz", "valid.txt.gz"),
        ("my.svm", "my.t"),
        ("my.libsvm", "my.libsvm.t"),
        ("my_train.svmlight", "my_test.svmlight"),
        ("rcv1_train.binary.bz2", "rcv1_test.binary.bz2"),
        ("dna.scale.tr", "dna.scale.val"),
        ("agaricus.txt.train", "agaricus.txt.test"),
    ],
)
def test_a_pair_is_found_from_its_folder_or_its_training_file(tmp_path, train, test):
    files = {train: packed(train, TRAIN), test: packed(test, TEST)}
    write(tmp_path / "set", files | {"README.txt": PROSE, "meta.json": "{}"})
    check(tmp_path, "set")
    check(tmp_path, f"set/{train}")


def test_archives_subfolders_and_a_download_beside_its_content(tmp_path):
    pair = {"set/a9a": TRAIN.encode(), "set/a9a.t.gz": gzip.compress(TEST.encode())}
    write(tmp_path, {"set.zip": zip_of(pair), "set.tgz": tar_of(pair, "w:gz")})
    write(tmp_path, pair | {"set/a9a.bz2": packed("a9a.bz2", TRAIN)})
    write(tmp_path, {"split/train/rows.svm": TRAIN, "split/test/rows.svm": TEST})
    for entry in ("set.zip", "set.tgz", "set", "split"):
        check(tmp_path, entry)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: "\n" + text.replace("\n", "\n \n").replace(" ", "\t"),
        lambda text: ("# Größe\n" + text.replace("\n", " # a b c d 9:9\n")).encode("cp1252"),
        lambda text: text.replace("+1", "+1 qid:7").replace("-1 ", "-1 qid:8 ").rstrip(),
        lambda text: text.replace("+1", "2").replace("-1 ", "1 "),
        lambda text: text.replace("+1", "1.0").replace("-1 ", "0.0 "),
        lambda text: text.replace("1:", "0:").replace("2:", "1:").replace("3:", "2:"),
    ],
)
def test_other_ways_of_saving_give_the_same_arrays(tmp_path, save):
    check(write(tmp_path, {"train.txt": save(TRAIN), "test.txt": save(TEST)}), "train.txt")


def test_both_files_count_from_the_same_index_and_have_the_same_width(tmp_path):
    write(tmp_path, {"a": TRAIN, "a.t": "1 0:9\n-1 5:8\n"})
    assert read(tmp_path, "a", training=True).x[3].tolist() == [0, 4, 25, 6, 0, 0]
    test = read(tmp_path, "a")
    assert test.x.tolist() == [[9, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 8]]
    assert "only a.t has a feature 0" in test.notes
    assert "only a.t has features above 3" in test.notes


@pytest.mark.parametrize("density", [0.1, 1])
@pytest.mark.parametrize("classes", [3, None])
def test_a_file_of_many_blocks_is_split_as_its_arrays_are(tmp_path, monkeypatch, density, classes):
    monkeypatch.setattr(parsing, "_BLOCK_CHARACTERS", 500)
    monkeypatch.setattr(dataset, "_BLOCK_VALUES", 30)
    random = np.random.default_rng(0)
    x = np.where(random.random((200, 12)) < density, random.normal(size=(200, 12)), 0)
    y = random.integers(classes, size=200) if classes else random.normal(size=200).round(2)
    dump_svmlight_file(x.astype(np.float32), y, str(tmp_path / "rows"))
    np.savez(tmp_path / "rows.npz", x=x.astype(np.float32), y=y)
    for training in (True, False):
        seen, expected = (read(tmp_path, it, training=training) for it in ("rows", "rows.npz"))
        assert np.array_equal(seen.x, expected.x) and np.array_equal(seen.y, expected.y)
    assert seen.data.fingerprint == expected.data.fingerprint
    assert seen.data.objective == ("classification" if classes else "regression")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 1:0.5 2", "'2' is not INDEX:VALUE"),
        ("1 1:0,5", "'1:0,5' is not INDEX:VALUE"),
        ("1 -1:5", "'-1:5' is not INDEX:VALUE"),
        ("1 qid:1 3:1 2:1", "feature 2 follows feature 3"),
        ("1 2:nan", "'2:nan' is NaN"),
        ("1 2:1e39", "'2:1e39' is NaN, infinite or too large"),
        ("inf 2:1", "the label 'inf' is NaN, infinite"),
        ("cat 2:1", "the label 'cat' is not a number"),
        ("1,3 2:1", "multi-label"),
        (" 2:1 3:1", "has no label"),
        ("1 99999999999:1", "index in '99999999999:1' is too large"),
        ("1\xa02:1", "non-breaking space"),
    ],
)
@pytest.mark.parametrize("lines_before", [0, 60])
def test_a_faulty_line_is_named(tmp_path, monkeypatch, line, cause, lines_before):
    monkeypatch.setattr(parsing, "_BLOCK_CHARACTERS", 100)
    before = f"# comment\n\n{TRAIN}" * (lines_before // 6)
    write(tmp_path, {"rows.txt": f"{before}{line}\n{TRAIN}"})
    with pytest.raises(InputError, match=f"rows.txt, line {lines_before + 1}: .*{cause}"):
        read(tmp_path, "rows.txt")


@pytest.mark.parametrize(
    ("files", "entry", "cause"),
    [
        ({"a.svm": "# nothing\n"}, "a.svm", "has no samples"),
        ({"a": TRAIN, "a.t": ""}, "a", "a.t has no samples"),
        ({"a": TRAIN, "a.t": "0 1:1\n"}, "a", "classes differ"),
        ({"a": TRAIN, "a.t.bz2": bz2.compress(TEST.encode())[:-9]}, "a", "cannot be unpacked"),
        ({"a.xz": lzma.compress(TRAIN.encode())[:-20]}, "a.xz", "cannot be unpacked"),
        ({"a.gz": gzip.compress(TRAIN.encode())[:-9]}, "a.gz", "cannot be unpacked"),
        ({"d/a1a": TRAIN, "d/a9a": TRAIN, "d/a9a.t": TEST}, "d", "several LIBSVM files"),
        ({"d/a9a.t": TEST}, "d", "no LIBSVM file to train on"),
        ({"a": "1,2 1:1 2:1\n3,4 1:1 4:1\n"}, "a", "multi-label"),
        ({"news20": "1 1355191:1\n-1 1:1\n"}, "news20", "limits are 100,000 features, and 8 GiB"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, files, entry, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path, files), entry)


def test_too_many_sparse_rows_are_refused_before_the_file_has_been_read(tmp_path):
    write(tmp_path, {"wide": "1 90000:1\n-1 1:1\n" * 100_000 + "a faulty line\n"})
    with pytest.raises(InputError, match="too large to be stored densely"):
        read(tmp_path, "wide")


def test_the_dense_rows_are_never_all_in_memory(tmp_path):
    write(tmp_path, {"wide": "1 5000:1\n-1 1:1\n" * 3000})
    tracemalloc.start()
    try:
        data = prepare(str(tmp_path / "wide"), None, tmp_path, tmp_path / "study")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "study" / data.location / "x_train.npy").stat().st_size / 3


def test_prose_and_tables_are_read_as_before(tmp_path):
    table = "a,label\n" + "1,0\n2,1\n" * 10
    write(tmp_path, {"book.txt": PROSE, "wiki/train.txt": PROSE, "wiki/test.txt": PROSE})
    write(tmp_path, {"wiki/counts.svm": TRAIN, "both/rows.csv": table, "both/rows.svm": TRAIN})
    write(tmp_path, {"times.txt": "2024 12:30\n2025 13:45\n" * 20})

    def prepared(entry, objective=None):
        return prepare(str(tmp_path / entry), None, tmp_path, None, objective=objective)

    assert prepared("book.txt").kind == prepared("wiki").kind == "tokens"
    assert prepared("times.txt", "causal-lm").kind == "tokens"
    assert prepared("both").shape == [1]


def test_a_part_of_the_named_file_is_not_taken_for_its_held_out_set(tmp_path):
    write(tmp_path, {"all.svm": TRAIN * 5, "all_train.svm": TRAIN, "all_test.svm": TRAIN})
    data = read(tmp_path, "all.svm").data
    assert (data.train, data.held_out) == (18, 2)


def test_the_held_out_file_is_the_one_in_the_same_form(tmp_path):
    check(
        write(tmp_path, {"train.svm": TRAIN, "test.libsvm": TRAIN, "test.svm": TEST}), "train.svm"
    )


def test_a_changed_held_out_file_is_read_again(tmp_path):
    check(write(tmp_path, {"a": TRAIN, "a.t": TEST}), "a")
    assert read(write(tmp_path, {"a.t": TEST * 2}), "a").data.held_out == 4


@pytest.mark.parametrize("name", ["{}", "{}.bz2", "{}.xz", "epsilon/{}.bz2"])
def test_epsilon_is_found_under_its_published_names(tmp_path, name):
    with pytest.raises(MissingData, match=r"epsilon_normalized\.t\.bz2"):
        read(tmp_path, "epsilon")
    names = [name.format(it) for it in ("epsilon_normalized", "epsilon_normalized.t")]
    texts = [TRAIN + "1 2000:1\n", TEST]
    write(tmp_path, {it: packed(it, text) for it, text in zip(names, texts, strict=True)})
    test = read(tmp_path, "epsilon")
    assert (test.data.recipe, test.data.train, test.x.shape) == ("epsilon", 5, (2, 2000))
    assert "not the published epsilon, which has 400,000 + 100,000" in test.notes


def test_without_scikit_learn_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"ddlbench\[libsvm\]"):
        read(write(tmp_path, {"a": TRAIN}), "a")
