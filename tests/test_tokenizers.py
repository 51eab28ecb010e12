"""Text through a model's own tokenizer. transformers by itself gives the expected ids."""

import gzip
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, trainers

from ddlbench import Study
from ddlbench.app import workflow
from ddlbench.core.errors import InputError
from ddlbench.workloads.sources import hub, tokenized
from ddlbench.workloads.sources.contents import TextRequest
from ddlbench.workloads.sources.prepare import prepare
from ddlbench.workloads.workload import Workload

pytestmark = pytest.mark.slow

TEXT = "\n\n".join("  ".join(tiny_models.sentences(9, seed)) + " \n" for seed in range(60))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("tokenizers")
    saved = {name: tiny_models.save(home / name, name) for name in ("llama", "gpt2", "bert", "t5")}
    # Llama 2's kind has no words, and puts a mark before whatever it is given.
    pieces = Tokenizer(models.BPE(unk_token="<unk>"))
    pieces.normalizer = normalizers.Sequence(
        [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
    )
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>"], show_progress=False)
    pieces.train_from_iterator([TEXT], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces).save_pretrained(home / "marked")
    transformers.ByT5Tokenizer().save_pretrained(home / "bytes")
    return saved | {name: str(home / name) for name in ("marked", "bytes")}


def own(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def stream_of(path, folder, study):
    text = TextRequest(tokenizer=hub.locate(folder, "tokenizer_config.json", with_code=False))
    data = prepare(str(path), None, Path(), study, text=text)
    parts = [np.load(study / data.location / f"x_{split}.npy") for split in ("train", "test")]
    return np.concatenate(parts).tolist()


def only_run(folder, **keys):
    plan = workflow.plan_study(Study(repeats=1, device="cpu", batch_size=2, **keys), folder)
    assert not plan.unsupported
    return plan.runs[0]


def held_out(run, study):
    batches = Workload(run.model, run.data).batches(study, run.data.held_out, training=False)
    return batches, next(batches.stream(1, [torch.device("cpu")], 0, torch.float32))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "marked", "bytes"])
def test_pieces_give_the_ids_of_the_whole_text(folders, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tokenized, "PIECE_CHARACTERS", 301)
    monkeypatch.setattr(tokenized, "_CONTEXT_CHARACTERS", 97)
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    assert (
        stream_of(tmp_path / "a.txt", folders[name], tmp_path) == own(folders[name])(TEXT).input_ids
    )


def test_a_text_reads_the_same_however_it_was_saved(folders, tmp_path):
    (tmp_path / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "packed.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    for name in ("windows.txt", "packed.txt.gz"):
        ids = stream_of(tmp_path / name, folders["gpt2"], tmp_path)
        assert ids == own(folders["gpt2"])(TEXT).input_ids
    (tmp_path / "wide.txt").write_bytes(TEXT.encode("utf-16"))
    with pytest.raises(InputError, match=r"wide.txt is not UTF-8"):
        stream_of(tmp_path / "wide.txt", folders["gpt2"], tmp_path)


def test_memory_does_not_grow_with_the_text(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenized, "PIECE_CHARACTERS", 2**12)
    monkeypatch.setattr("ddlbench.workloads.sources.spool._BLOCK_VALUES", 2**12)
    text = TextRequest(tokenizer=hub.locate(folders["gpt2"], "config.json", with_code=False))
    peaks = []
    for copies in (1, 5, 50):
        (tmp_path / "a.txt").write_text(TEXT.replace("\n", " ") * copies, encoding="utf-8")
        tracemalloc.start()
        prepare(str(tmp_path / "a.txt"), None, Path(), tmp_path, text=text)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_text_is_tokenised_once_for_a_study(folders, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    loads = []
    monkeypatch.setattr(
        tokenized, "packed", lambda *it, real=tokenized.packed: loads.append(1) or real(*it)
    )
    keys = {"models": folders["llama"], "datasets": str(tmp_path / "a.txt"), "lora": [0, 2]}
    for _ in range(2):
        only_run(tmp_path / "study", **keys, sequence_length=[8, 16], pretrained=[True, False])
    assert len(loads) == 1


def test_the_rows_of_a_table_are_packed_with_an_end_after_each(folders, tmp_path):
    texts = tiny_models.sentences(30)
    table = tiny_models.write_table(tmp_path / "a.csv", text=texts)
    encoded = own(folders["llama"])(texts).input_ids
    expected = [it for ids in encoded for it in [*ids, tiny_models.END]]
    assert stream_of(table, folders["llama"], tmp_path) == expected


def write_splits(folder, **columns):
    folder.mkdir()
    for split in ("train", "valid"):
        tiny_models.write_table(folder / f"{split}.csv", **columns)
    return str(folder)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_texts_with_labels_are_cut_padded_and_masked(folders, tmp_path, name):
    texts = tiny_models.sentences(12)
    data = write_splits(tmp_path / "data", text=texts, label=[0, 1] * 6)
    run = only_run(tmp_path / "study", models=folders[name], datasets=data, sequence_length=7)
    batches, batch = held_out(run, tmp_path / "study")
    expected = own(folders[name])(
        texts, max_length=7, padding="max_length", truncation=True, return_tensors="pt"
    )
    torch.testing.assert_close(
        batch.inputs, {it: expected[it] for it in ("input_ids", "attention_mask")}
    )
    assert batches.tokens([0]) == expected.attention_mask.sum() < 12 * 7


def test_two_columns_are_a_pair(folders, tmp_path):
    first, second = tiny_models.sentences(12), tiny_models.sentences(12, seed=1)
    data = write_splits(tmp_path / "data", premise=first, hypothesis=second, label=[0, 1] * 6)
    columns = {"input": ["premise", "hypothesis"]}
    run = only_run(tmp_path / "study", models=folders["bert"], datasets=data, columns=columns)
    expected = own(folders["bert"])(first, second, padding=True, return_tensors="pt")
    torch.testing.assert_close(held_out(run, tmp_path / "study")[1].inputs, dict(expected))


@pytest.mark.parametrize("names", [("en", "de"), ("source", "target"), ("article", "summary")])
def test_target_texts_are_padded_with_the_ignored_label(folders, tmp_path, names):
    sources, targets = tiny_models.sentences(12), tiny_models.sentences(12, seed=1)
    data = write_splits(
        tmp_path / "data", id=range(12), **dict(zip(names, [sources, targets], strict=True))
    )
    run = only_run(tmp_path / "study", models=folders["t5"], datasets=data)
    batches, batch = held_out(run, tmp_path / "study")
    expected = own(folders["t5"])(sources, text_target=targets, padding=True, return_tensors="pt")
    expected["labels"][expected.labels == tiny_models.PAD] = -100
    torch.testing.assert_close(batch.inputs, dict(expected))
    assert batches.tokens([0]) == expected.attention_mask.sum() + (expected.labels >= 0).sum()


def test_a_pretrained_model_is_never_given_word_ids_unasked(folders, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    keys = {"datasets": str(tmp_path / "a.txt"), "sequence_length": 8}
    bare = tiny_models.save(tmp_path / "bare", "llama")
    for file in Path(bare).glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="has pretrained weights but no tokenizer"):
        only_run(None, models=bare, **keys)
    assert only_run(None, models=bare, pretrained=False, **keys).data.has_word_ids
    assert only_run(None, models=bare, tokenizer="words", **keys).data.has_word_ids

    factory = f"""
        import transformers

        def model(shape, classes):
            return transformers.AutoModelForCausalLM.from_pretrained({bare!r})
    """
    (tmp_path / "net.py").write_text(textwrap.dedent(factory))
    with pytest.raises(InputError, match=r"loads the pretrained .* set tokenizer"):
        only_run(None, models=f"{tmp_path}/net.py:model", **keys)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="set tokenizer"):
        patch.setattr("ddlbench.workloads.skeletons.MOST_REAL_BYTES", 1)
        only_run(None, models=f"{tmp_path}/net.py:model", **keys)
    for model in (bare, f"{tmp_path}/net.py:model", "gpt-tiny"):
        run = only_run(None, models=model, tokenizer=folders["llama"], **keys)
        assert run.data.classes == len(own(folders["llama"])) and not run.data.has_word_ids
