"""Reading parallel text files."""

import tarfile

import numpy as np
import parallel_texts
import pytest
import tiny_models
from parallel_texts import corpus, pairs, write

from ddlbench.core.errors import InputError
from ddlbench.core.mesh import Share
from ddlbench.study.subjects import at_length
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.sources.contents import TextRequest
from ddlbench.workloads.sources.prepare import prepare
from ddlbench.workloads.translation import vocabularies

pytestmark = pytest.mark.needs("sacrebleu")
FOR_TRANSLATOR = TextRequest(objective="seq2seq", subwords=4000)


def read(path, study=None, columns=None, request=FOR_TRANSLATOR):
    return prepare(str(path), None, path, study, columns, text=request)


def stored(data, study, split):
    """The pairs of sentences that a job would read."""
    prepared = study / data.location
    vocabulary = vocabularies.load(prepared)
    sides = []
    for ids, edges in (("x", "edges"), ("y", "y_edges")):
        ids, edges = (np.load(prepared / f"{name}_{split}.npy") for name in (ids, edges))
        sides.append([vocabulary.text(row.tolist()) for row in np.split(ids, edges[1:-1])])
    return list(zip(*sides, strict=True))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(corpus(tmp_path_factory.mktemp("clean")))


def test_the_sentences_come_back_from_their_tokens(tmp_path):
    data = read(corpus(tmp_path / "texts"), tmp_path)
    assert stored(data, tmp_path, "train") == pairs(60)
    assert stored(data, tmp_path, "test") == pairs(9, seed=1)
    assert (data.metric, data.higher_is_better, data.objective) == ("BLEU", True, "seq2seq")


@pytest.mark.parametrize(
    "options",
    [
        {"suffix": ".gz"},
        {"suffix": ".txt"},
        {"newline": "\r\n"},
        {"encoding": "utf-8-sig"},
        {"languages": ("src", "tgt")},
        {"languages": ("en_US", "de_DE")},
    ],
    ids=str,
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, clean, options):
    assert read(corpus(tmp_path, **options)).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "stems",
    [
        ("train.en-de", "valid.en-de", "test.en-de"),
        ("train", "dev", "test_2016"),
        ("wmt/train", "wmt/newstest2013", "wmt/newstest2014"),
        ("train/corpus", "dev/corpus", "test/corpus"),
        ("train", "val", "train.tok"),
    ],
    ids=str,
)
def test_the_splits_are_found_by_their_names(tmp_path, clean, stems):
    for stem, rows in zip(stems, [pairs(60), pairs(9, seed=1), pairs(7, seed=2)], strict=True):
        write(tmp_path, stem, rows)
    (tmp_path / "README.md").write_text("A corpus.")
    assert read(tmp_path).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "asked",
    [FOR_TRANSLATOR, TextRequest(objective="seq2seq"), TextRequest()],
    ids=["built-in", "hugging face", "own"],
)
@pytest.mark.parametrize(
    ("form", "languages"),
    [
        ("{split}.{language}.txt", ("en", "de")),
        ("{split}_{language}.txt", ("en", "de")),
        ("{language}-{split}.txt", ("src", "tgt")),
        ("data/{language}.{split}.txt", ("en", "de")),
    ],
)
def test_every_model_reads_pairs_of_txt_files(tmp_path, form, languages, asked):
    folder = corpus(tmp_path / "texts", languages=languages)
    (folder / "data").mkdir()
    for file in list(folder.glob("*.*")):
        file.rename(folder / form.format(split=file.stem, language=file.suffix[1:]))
    data = read(folder, tmp_path, request=asked)
    assert stored(data, tmp_path, "train") == pairs(60)
    assert stored(data, tmp_path, "test") == pairs(9, seed=1)

    missing = form.format(split="val", language=languages[1])
    (folder / missing).unlink()
    with pytest.raises(InputError, match=f"has no {missing} beside it"):
        read(folder, request=asked)


def test_texts_of_two_classes_are_not_taken_for_translations(tmp_path):
    corpus(tmp_path, languages=("pos", "neg"), suffix=".txt")
    with pytest.raises(InputError, match="needs one train text"):
        read(tmp_path, request=TextRequest())


def test_pairs_of_files_that_are_left_out_are_named(tmp_path, clean):
    for stem in ("train.2", "holdout", "test"):
        write(corpus(tmp_path), stem, pairs(7, seed=2))
    assert "other pairs of files are not used: holdout.en, train.2.en" in read(tmp_path).notes
    assert not any("not used" in note for note in clean.notes)


def test_held_out_pairs_that_are_trained_on_are_counted(tmp_path):
    rows = [(f"{n} {en}", f"{n} {de}") for n, (en, de) in enumerate(pairs(60))]
    write(tmp_path, "train", rows[:50] + rows[:5])
    write(tmp_path, "val", [*rows[50:], (rows[7][0], "eins.")])
    assert not any("too high" in note for note in read(tmp_path).notes)
    write(tmp_path, "val", [*rows[50:], rows[0], rows[0], (rows[9][0] + " ", rows[9][1])])
    note = "3 of the 13 held-out pairs are also training pairs, which makes BLEU too high"
    assert note in read(tmp_path).notes


def test_the_notes_say_what_a_shorter_sequence_length_cuts(tmp_path):
    rows = [("dog " * words, "Hund") for words in [3] * 150 + [7] * 49 + [20]]
    data = read(write(corpus(tmp_path), "train", rows))
    assert data.notes[-1] == (
        "half of the training pairs fit 4 tokens, and the longest has 21; "
        "the default sequence_length, 8, cuts 1 of them"
    )
    assert at_length(data, 8).notes == at_length(data, 30).notes == data.notes
    assert "sequence_length 4 is below the default" in at_length(data, 4).notes[-1]


def test_an_archive_stands_for_its_folder(tmp_path, clean):
    with tarfile.open(tmp_path / "texts.tgz", "w:gz") as archive:
        archive.add(corpus(tmp_path / "texts"), "texts")
    assert read(tmp_path / "texts.tgz").fingerprint == clean.fingerprint


def test_blank_lines_at_the_end_and_empty_training_sentences_are_left_out(tmp_path, clean):
    folder = corpus(tmp_path / "texts")
    write(folder, "train", [*pairs(60)[:5], ("", "Hund"), ("dog", " "), ("", ""), *pairs(60)[5:]])
    for name in ("train.en", "val.de"):
        with (folder / name).open("a") as file:
            file.write("\n\n")
    data = read(folder, tmp_path)
    assert data.fingerprint == clean.fingerprint
    assert "training pairs with an empty side are left out: 2" in data.notes
    references = tmp_path / data.location / "references.txt"
    assert references.read_bytes() == (folder / "val.de").read_bytes()


def test_only_a_line_feed_ends_a_sentence(tmp_path, clean):
    spaces = "\u2028\u2029\x85\x0b\x0c\r"
    rows = [(en.replace(" ", spaces[n % 6]), de) for n, (en, de) in enumerate(pairs(60))]
    assert read(write(corpus(tmp_path), "train", rows)).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("stem", "columns", "source"),
    [
        ("train", None, "en"),
        ("train.de-en", None, "de"),
        ("train.de-en", {"input": "en", "label": "de"}, "en"),
        ("train", {"label": "EN"}, "de"),
    ],
)
def test_the_direction(tmp_path, stem, columns, source):
    data = read(write(tmp_path / "texts", stem, pairs(60)), tmp_path, columns)
    first = pairs(60)[0] if source == "en" else pairs(60)[0][::-1]
    assert first in stored(data, tmp_path, "train") + stored(data, tmp_path, "test")
    assert data.notes[0].startswith(f"it is translated from {source} ")


def test_without_held_out_files_a_tenth_is_drawn(tmp_path):
    rows = [(f"{n} {en}", f"{n} {de}") for n, (en, de) in enumerate(pairs(60))]
    data = read(write(tmp_path / "texts", "train", rows), tmp_path)
    train, held_out = (stored(data, tmp_path, split) for split in ("train", "test"))
    assert len(held_out) == 6 and sorted(train + held_out) == sorted(rows)


def test_the_vocabulary_is_learnt_from_the_training_pairs_alone(tmp_path):
    models = set()
    for name, rows in {"a": pairs(9, seed=1), "b": [("zebra ŋ", "Zebra ŋ")] * 50}.items():
        data = read(write(corpus(tmp_path / name), "val", rows), tmp_path)
        models.add((tmp_path / data.location / "subwords.model").read_bytes())
    assert len(models) == 1


def test_a_corpus_may_be_tiny_or_have_more_characters_than_subwords(tmp_path):
    write(write(tmp_path / "tiny", "train", [("a", "b")]), "val", [("a", "b")])
    assert read(tmp_path / "tiny").train == 1
    rows = [("a", "".join(chr(0x4E00 + 50 * n + it) for it in range(50))) for n in range(100)]
    write(write(tmp_path / "zh", "train", rows, ("en", "zh")), "val", rows[:2], ("en", "zh"))
    assert stored(read(tmp_path / "zh", tmp_path), tmp_path, "test") == rows[:2]


def test_a_long_sentence_is_cut_for_training_but_not_as_a_reference(tmp_path):
    long = ("dog " * 2000 + "cat", "Hund " * 2000 + "Katze")
    folder = write(write(tmp_path / "texts", "train", [*pairs(200), long]), "val", [long])
    data = read(folder, tmp_path)
    assert data.shape == data.label_shape == [11]  # Nine words, the full stop and the end.
    assert (tmp_path / data.location / "references.txt").read_text() == long[1] + "\n"
    assert "their references count in full" in data.notes[-1]


def test_padding_is_not_counted_as_tokens(tmp_path):
    data = read(corpus(tmp_path / "texts"), tmp_path)
    tokens = sum(len(sentence.split()) + 2 for pair in pairs(60) for sentence in pair)
    assert Batches(data, tmp_path, True, 60, Share(), seed=0).tokens([0]) == tokens


def test_a_table_of_pairs_is_read_like_the_files(tmp_path, clean):
    for name, rows in {"train.csv": pairs(60), "val.csv": pairs(9, seed=1)}.items():
        en, de = zip(*rows, strict=True)
        tiny_models.write_table(tmp_path / name, en=en, de=de)
    assert read(tmp_path, columns={"input": "en", "label": "de"}).fingerprint == clean.fingerprint


@pytest.mark.parametrize("first", [("Go.", "Geh."), ("one two big dog", "eins zwei groß Hund")])
def test_a_table_of_pairs_without_a_header_is_refused(tmp_path, first):
    def read_with(first_line):
        for name, rows in {"train.tsv": pairs(60), "val.tsv": pairs(9, seed=1)}.items():
            (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in [first_line, *rows]))
        return read(tmp_path)

    with pytest.raises(InputError, match=r"train\.tsv seems to have no header"):
        read_with(first)
    assert read_with(("English sentence", "German sentence")).held_out == 9


def test_other_models_read_a_folder_as_they_did_before(tmp_path):
    corpus(tmp_path)
    assert read(tmp_path, request=TextRequest()).metric == "BLEU"
    for name in ("train.txt", "valid.txt"):
        (tmp_path / name).write_text(" ".join(parallel_texts.WORDS) * 9)
    assert read(tmp_path, request=TextRequest()).metric == "perplexity"
    assert read(tmp_path).metric == "BLEU"


@pytest.mark.parametrize(
    ("files", "columns", "message"),
    [
        ({"train.de": b"Hund\n"}, None, "train.en and train.de have 60 and 1 lines"),
        ({"val.en": b"dog\n"}, None, "val.en and val.de have 1 and 9 lines"),
        ({"val.en": b"dog\rcat\r", "val.de": b"Hund\rKatze\r"}, None, "carriage returns alone"),
        ({"val.de": None}, None, "val.en has no val.de beside it"),
        ({"train.de": None}, None, "no pair of training files"),
        ({"train.de": "fünf\n".encode("cp1252") * 60}, None, "train.de is not UTF-8"),
        ({"train.de": None, "train.de.gz": b"Hund"}, None, "train.de.gz cannot be unpacked"),
        ({"train.en": b"", "train.de": b""}, None, "too few pairs"),
        ({"val.de": b"\n" * 9}, None, "too few pairs"),
        ({"train.fr": b"chien\n" * 60}, None, "has the languages de, en, fr; name the source"),
        ({"train2.en": b"dog", "train2.de": b"Hund"}, None, "several pairs of files"),
        ({}, {"input": "en", "label": "fr"}, 'there is no language "fr"'),
        ({}, {"input": "en", "label": "en"}, "name the source and the target"),
    ],
)
def test_bad_input_is_named(tmp_path, files, columns, message):
    corpus(tmp_path)
    for name, content in files.items():
        if content is None:
            (tmp_path / name).unlink()
        else:
            (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path, columns=columns)


def test_two_languages_without_english_need_a_direction(tmp_path):
    with pytest.raises(InputError, match="input: de, label: fr"):
        read(corpus(tmp_path, languages=("fr", "de")))
