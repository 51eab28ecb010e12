"""What is said of inference and of lossy runs, on records that are made up here."""

import json

import made_up
import pytest

from ddlbench.analysis import outcomes, verification
from ddlbench.analysis.figures import by_series
from ddlbench.analysis.sections import Analysis
from ddlbench.core import records

INFERENCE = {"phase": "inference", "epochs": None, "evals_per_epoch": None, "target": None}


@pytest.fixture
def add(tmp_path):
    def add(implementation, workers, rate, precision="fp32", **result):
        results = {0: {"latency_p50_seconds": 0.002} | result}
        settings = INFERENCE | {"steps": 100, "precision": precision}
        made_up.add(tmp_path, implementation, workers, [rate], results, **settings)
        return Analysis(tmp_path)

    return add


def test_a_latency_comes_with_its_batch_and_a_speed_up_with_its_measure(add):
    add("pytorch", 1, 1000)
    analysis = add("onnxruntime", 2, 3000, "int8", timed_seconds=0.25)
    *texts, table, _ = analysis.answer_in_words()
    assert "latency is 2.00 ms, for a batch of 64 samples." in repr(texts)
    assert (
        "latency is 2.00 ms, for a batch of 32 samples on each worker. "
        "Its throughput is 3.00 times that of pytorch in fp32."
    ) in repr(texts)
    assert [(row["batch per worker"], row["note"]) for row in table.rows] == [
        (64, ""),
        (32, "lossy; timed for only 0.250 s"),
    ]
    tables = [part for part in analysis.figures() if hasattr(part, "rows")]
    assert [it.rows[0]["batch per worker"] for it in tables] == [64, 32]


def test_every_precision_but_fp32_is_marked_as_lossy(add, tmp_path):
    add("pytorch", 1, 1000)
    add("pytorch", 1, 1100, "bf16")
    analysis = add("onnxruntime", 1, 3000, "int8")
    assert sorted(run.task.title.split(",")[0] for run in analysis.stored_runs) == [
        "onnxruntime x1 (lossy precision int8)",
        "pytorch x1",
        "pytorch x1 (lossy precision bf16)",
    ]
    assert "Note that bf16 is lossy." in repr(analysis.answer_in_words())
    analysis.save()
    answers = json.loads((tmp_path / "answer.json").read_text())["answers"]
    marks = {it.get("precision"): it.get("lossy") for it in answers}
    assert marks == {None: None, "bf16": True, "int8": True}


def test_a_failed_check_names_the_precision_that_failed(add, tmp_path):
    add("onnxruntime", 1, 3000, "int8")
    (tmp_path / "verdicts").mkdir(exist_ok=True)
    verdict = {"implementation": "onnxruntime", "verified": False, "reason": "far off"}
    records.write(tmp_path / "verdicts/onnxruntime.json", verdict)
    (warning,) = verification.warnings(Analysis(tmp_path).stored_runs)
    assert warning.startswith("onnxruntime (lossy precision int8) x1 for lenet on mnist failed")


def test_the_table_of_problems_says_which_runs_were_lossy(add, tmp_path):
    diverged = {0: {"status": "diverged", "reason": "the loss is not finite"}}
    made_up.add(tmp_path, "ddp", 2, [1], diverged, extra={"compression": "fp16"})
    made_up.add(tmp_path, "ddp", 2, [1], diverged, precision="bf16")
    analysis = add("onnxruntime", 1, 1, "int8", status="failed", reason="it broke")
    for runs in (analysis.stored_runs, outcomes.brief(tmp_path)):
        assert sorted(row["implementation"] for row in outcomes.problems(runs).rows) == [
            "ddp",
            "ddp (lossy compression fp16)",
            "onnxruntime (lossy precision int8)",
        ]


def test_the_methods_give_an_optimiser_only_for_training(add, tmp_path):
    text = repr(add("pytorch", 1, 1000).methods())
    assert "batch size 64" in text and "steps 100" in text
    assert not [word for word in ("lr ", "momentum", "optimizer", "schedule") if word in text]
    made_up.add(tmp_path / "training", "pytorch", 1, [1000])
    assert "lr 0.1; momentum 0.9" in repr(Analysis(tmp_path / "training").methods())


def test_the_implementations_of_collectives_differ_in_colour():
    rows = [{"series": it, "implementation": it} for it in ("distributed", "horovod")]
    assert len(set(by_series(rows)[0].to_dict()["scale"]["range"])) == 2
