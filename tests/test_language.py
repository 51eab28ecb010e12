"""Text, and the language models."""

import gzip
import math

import numpy as np
import pytest
import torch
from helpers import benchmark

from ddlbench import InputError, Study
from ddlbench.app.workflow import plan_study
from ddlbench.core.data import Model
from ddlbench.core.mesh import Share
from ddlbench.core.tasks import load_task
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.sources import text
from ddlbench.workloads.sources.prepare import prepare
from ddlbench.workloads.workload import Workload

LINES = "the cat sat\nthe dog sat on the café\n\nthe cat ran\n" * 20


@pytest.mark.parametrize(
    ("name", "dataset", "count"),
    [
        ("gpt2", "tokens", 124_439_808 + 50_257 * 768),  # GPT-2 small, and a head of its own
        ("lstm", "wikitext2", 33_556_078),  # as the AWD-LSTM's authors count theirs
    ],
)
def test_parameter_counts(name, dataset, count):
    model = Workload(Model(name), DATASETS[dataset].in_sequences(70)).skeleton()
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("name", ["gpt-tiny", "lstm"])
def test_no_token_sees_a_later_one_or_an_earlier_batch(name):
    model = Workload(Model(name), DATASETS["wikitext2"].in_sequences(6)).build(seed=0)
    x = torch.arange(6)[None]
    first, changed, again = model(x), model(x.where(x != 3, 9)), model(x)
    assert torch.equal(first[:, :3], changed[:, :3]) and torch.equal(first, again)
    assert not torch.allclose(first[:, 4], changed[:, 4])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("A.TXT", LINES.encode("utf-16")),
        ("a.txt", LINES.replace("\n", "\r").replace(" ", " \t").encode("cp1252")),
        ("a.txt.gz", gzip.compress(LINES.rstrip("\n").encode(), mtime=0)),
    ],
    ids=["windows", "utf-16", "old", "gzip"],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / "clean.txt").write_text(LINES, encoding="utf-8")
    (tmp_path / name).write_bytes(content)
    assert text.read(tmp_path / name).describe() == text.read(tmp_path / "clean.txt").describe()


def test_splits_unknown_words_and_labels(tmp_path):
    (folder := tmp_path / "wikitext-2").mkdir()
    (folder / "wiki.train.tokens").write_text("a b a b c\na b\n")
    (folder / "wiki.valid.tokens").write_text("b new a c b a\n")
    data = prepare("wikitext2", None, tmp_path, tmp_path / "study").in_sequences(3)
    assert (data.classes, data.train, data.held_out) == (4, 2, 2)
    assert "not the published wikitext2" in data.notes[-1]
    x, labels, _ = Batches(data, tmp_path / "study", False, 8, Share(), 0)[0]
    assert (x.tolist(), labels.tolist()) == ([[2, 0, 1], [0, 2, 1]], [[0, 1, 0], [2, 1, 3]])
    (folder / "wiki.train.tokens").unlink()
    with pytest.raises(InputError, match="needs one train text"):
        prepare(str(folder), None, tmp_path, None)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"implementations": "pipedream", "clip": 1}, "whole gradient's norm"),
        ({"implementations": "gpipe", "models": "lstm"}, "tied weights"),
        ({"sequence_length": 300}, "up to 256 tokens"),
        ({"models": "lenet"}, "takes images"),
        ({"datasets": "highres"}, "takes text"),
        ({"datasets": "highres", "models": "lenet", "checkpoint": "always"}, "no blocks"),
        ({"implementations": "deepspeed", "precision": "fp16"}, "use bf16"),
        ({"implementations": "ddp", "phase": "inference"}, "use pytorch, replicas"),
        ({"implementations": "ddp", "accumulation": 9}, "cannot be split into 18 parts"),
    ],
)
def test_what_cannot_work_is_unsupported_at_planning(keys, reason):
    study = Study(
        **{"models": "gpt-tiny", "datasets": "tokens", "workers": 2, "sequence_length": 8} | keys
    )
    (refusal,) = plan_study(study).unsupported.values()
    assert reason in refusal


@pytest.mark.slow
def test_a_pipeline_learns_a_text_and_reports_its_true_perplexity(tmp_path):
    (tmp_path / "a.txt").write_text(LINES * 4, encoding="utf-8")
    keys = {
        "models": "gpt-tiny",
        "datasets": tmp_path / "a.txt",
        "sequence_length": 10,
        "batch_size": 8,
    }
    keys |= {"implementations": "pipedream-flush", "workers": 2, "device": "cpu", "repeats": 1}
    (run,) = benchmark(out := tmp_path / "out", **keys, epochs=3, target=2, save_weights=True)
    assert (run["status"], run["accuracy"], run["verified"]) == ("ok", None, True), run["reason"]
    assert run["tokens_per_second"] == pytest.approx(10 * run["samples_per_second"])
    assert run["perplexity"] < 2 and run["seconds_to_target"]
    task_folder = out / "runs" / run["run_id"]
    task = load_task(task_folder)
    model = Workload(task.model, task.data).build(seed=0)
    model.load_state_dict(torch.load(task_folder / "weights.pt"))
    words = torch.from_numpy(np.load(out / task.data.location / "x_test.npy")).long()
    count = (len(words) - 1) // 10 * 10
    loss = torch.nn.functional.cross_entropy(
        model(words[:count].view(-1, 10)).flatten(0, 1), words[1 : count + 1]
    )
    assert run["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-5)
