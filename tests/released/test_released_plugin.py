"""Implementations that other packages wrote for ddlbench 0.1.0 keep working."""

import json
import os
import subprocess
import sys

import pytest
from released_files import HERE, write_own_workload

from ddlbench.implementations.descriptions import Description
from ddlbench.planning.layout import Share
from ddlbench.planning.schedules import Rule
from ddlbench.workloads.batches import Batch

# Entry points are read once in a process, so the study needs a new one.
SCRIPT = """
import json, sys
import ddlbench

results = ddlbench.run(ddlbench.Study(**json.loads(sys.argv[1])), "out", repeats=1)
assert results.equals(ddlbench.load_results("out"))
results.to_json("results.json", orient="records")
"""


def one_piece(rows, parts):
    return [rows]


# In the released order, with the default and another value.
ARGUMENTS = {
    "package": (None, "numpy"),
    "options": ((), ("microbatches", "backend")),
    "rule": (Rule.SYNCHRONOUS, Rule.FLUSH),
    "one_worker": (False, True),
    "one_process": (False, True),
    "equal_replicas": (False, True),
    "equal_microbatches": (False, True),
    "pieces": (None, one_piece),
    "phases": (("training",), ("training", "inference")),
    "even_nodes": (False, True),
    "fp16": (False, True),
    "fp64": (True, False),
    "compiles": (True, False),
    "channels_last": (True, False),
    "fused": (("sgd", "adamw"), ("adamw",)),
    "gloo_on_gpus": (False, True),
}
REQUIRED = {"name": "mine", "summary": "my own", "trainer": "mine.trainers:Mine"}


def attributes(description, names):
    return {name: getattr(description, name) for name in names}


def test_a_description_has_the_released_defaults():
    description = Description(**REQUIRED)
    defaults = {name: default for name, (default, _) in ARGUMENTS.items() if name != "pieces"}
    assert attributes(description, defaults) == defaults
    assert description.pieces(range(7), 3) == [range(3), range(3, 5), range(5, 7)]


@pytest.mark.parametrize("changed", ARGUMENTS)
def test_a_description_takes_every_argument_by_position_and_by_keyword(changed):
    """One argument changes at a time, so that two flags cannot swap places unnoticed."""
    values = REQUIRED | {name: default for name, (default, _) in ARGUMENTS.items()}
    values["pieces"] = Description(**REQUIRED).pieces
    values[changed] = ARGUMENTS[changed][1]
    assert attributes(Description(*values.values()), values) == values
    assert attributes(Description(**values), values) == values


def test_the_rules_keep_their_names():
    assert {"SYNCHRONOUS", "GPIPE", "FLUSH", "STASH", "DOUBLE_BUFFERED"} <= set(Rule.__members__)


def test_a_share_and_a_batch_keep_their_arguments():
    share = Share(replica=1, replicas=2, microbatches=3, inputs=True, labels=False)
    assert share == Share(1, 2, 3, True, False)
    assert share.pieces(10) == [range(2, 4), range(6, 7), range(9, 10)]
    assert Share().pieces(10) == [range(10)]
    batch = Batch(inputs="x", labels="y", size=8, lr=0.5, until_drain=3)
    assert batch == Batch("x", "y", 8, 0.5, 3)


@pytest.mark.slow
def test_a_plug_in_trains_on_two_workers_and_is_verified(tmp_path):
    """This is also the test of `ddlbench.run`, which would otherwise need a study of its own."""
    keys = write_own_workload(tmp_path) | {
        "implementations": ["subclass", "scratch"],
        "device": "cpu",
        "workers": 2,
        "batch_size": 16,
        "epochs": 2,
        "accumulation": 2,
        "backend": "gloo",
        "optimizer": ["sgd", "adamw"],
        "exclude": [{"implementation": "subclass", "optimizer": "adamw"}],
        "breakdown": False,
    }
    paths = [str(HERE / "plugin"), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(keys)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    runs = json.loads((tmp_path / "results.json").read_text())
    columns = ("run_id", "status", "verified", "accumulation", "checkpoint", "backend")
    assert [[run[column] for column in columns] for run in runs] == [
        ["subclass-w2-r0-5ba6e181b26a", "ok", True, 2, "never", "gloo"],
        ["scratch-w2-r0-d703bfa50b86", "ok", True, None, None, None],
        # A verdict is about its own run. Version 0.1.0 wrongly gave this one that of the other.
        ["scratch-w2-r0-01acdc2ae556", "unsupported", None, None, None, None],
    ], [run["reason"] for run in runs]
    subclass, scratch, _ = runs
    assert subclass["eval_loss"] == pytest.approx(scratch["eval_loss"], rel=1e-4)
    assert (tmp_path / "out" / "report.html").exists()
