"""Runs that are really killed, and then resumed, against runs that have no `save_every`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TRAIN, benchmark, write_workload
from resumed_models import COLD_SECONDS, STEP_SECONDS

from ddlbench import Study
from ddlbench.core import checkpoints, records
from ddlbench.core.replacement import REPLACED
from ddlbench.core.tasks import load_task
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.launch.launchers import describe_site
from ddlbench.study import planners
from ddlbench.study.plan import make_plan

pytestmark = pytest.mark.slow
BATCH = 12
#: There are 4 steps in an epoch.
STEPS = 3 * (TRAIN // BATCH)
AT_EVERY_CHANCE = 1e-6


class Run:
    """A study of one run. Each attempt is a `run` of that study, which retries what has failed."""

    def __init__(self, out, **keys):
        self.out = out
        self.keys = keys

    def attempt(self, **orders):
        """See resumed_models.py for the orders."""
        self.out.with_suffix(".orders").write_text(json.dumps(orders))
        (self.row,) = benchmark(self.out, **self.keys)
        self.folder = self.out / "runs" / self.row["run_id"]
        self.result = records.read(self.folder / "result.json")
        return self

    def killed(self, **orders):
        self.attempt(**orders)
        assert self.result["status"] == "failed"
        assert "SIGKILL" in self.result["reason"], self.result["reason"]
        return self

    def finished(self, **orders):
        self.attempt(**orders)
        assert self.result["status"] == "ok", self.result["reason"]
        return self

    @property
    def weights(self):
        return torch.load(self.folder / "weights.pt")

    @property
    def curve(self):
        return records.read_lines(self.folder / "metrics.jsonl")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workload")
    shutil.copy(Path(__file__).with_name("resumed_models.py"), folder)
    return write_workload(folder) | {
        "models": f"{folder}/resumed_models.py:layered",
        "batch_size": BATCH,
        "epochs": 3,
        "warmup_steps": 2,
        "optimizer": "adamw",
        "lr": 0.01,
        "schedule": "cosine",
        "save_weights": True,
        "verify": False,
    }


def assert_same_training(resumed, plain):
    torch.testing.assert_close(resumed.weights, plain.weights, rtol=0, atol=0)

    def learning(run):
        return [(it["step"], it["train_loss"], it.get("eval_loss")) for it in run.curve]

    def work(run):
        sent_bytes = [stage["sent_bytes"] for stage in run.result.get("stages", [])]
        return run.result["samples"], run.result["updates"], run.result["loss_scale"], sent_bytes

    assert learning(resumed) == learning(plain)
    assert work(resumed) == work(plain)


def check_resuming(folder, keys, kills):
    plain = Run(folder / "plain", **keys).finished()
    resumed = Run(folder / "resumed", **keys, save_every=AT_EVERY_CHANCE)
    for step in kills:
        resumed.killed(kill_after=step)
        assert step <= checkpoints.saved_step(resumed.folder) < STEPS
    resumed.finished()
    assert resumed.result["restarts"] == len(kills)
    assert resumed.result["restart_note"] is None
    assert not (resumed.folder / checkpoints.FOLDER).exists()
    assert_same_training(resumed, plain)
    return resumed


def case(implementation, workers, kills, **settings):
    package = IMPLEMENTATIONS[implementation].package
    marks = [] if package in (None, "torchgpipe") else [pytest.mark.needs(package)]
    name = "-".join(map(str, [implementation, workers, *settings.values()]))
    settings |= {"implementations": implementation, "workers": workers}
    return pytest.param(settings, kills, marks=marks, id=name)


# Step 1 is within warm-up, steps 4 and 8 end an epoch, and the others are in the middle of one.
CASES = [
    case("pytorch", 1, [1, 4, 7], accumulation=2),
    # With three ranks, the rounding of a sum depends on where in its bucket a gradient lies.
    case("ddp", 3, [3, 8], accumulation=2),
    case("horovod", 2, [3, 8]),
    case("allreduce", 2, [6], precision="fp16"),
    case("lightning", 2, [6], accumulation=2),
    case("fsdp", 2, [4, 7]),
    case("deepspeed", 2, [6], zero_stage=0),
    # Stage 1 has the same optimiser as stage 2.
    case("deepspeed", 2, [6], zero_stage=2, accumulation=2),
    case("deepspeed", 2, [4], zero_stage=3),
    case("gpipe", 2, [3, 8], cuts="5", microbatches=2, deferred_batch_norm=True),
    case("gpipe-dist", 2, [6], cuts="5", microbatches=2),
    case("pipedream-flush", 2, [6], cuts="5", microbatches=2),
    case("mesh", 2, [6], accumulation=2),
    case("mesh", 4, [4, 7], pipeline_parallel=2, cuts="1", microbatches=2),
    case("deepspeed", 2, [6], zero_stage=2, offload=True),
    case("pipedream", 3, [1, 4, 7], cuts="3 7"),
    case("pipedream-2bw", 3, [3, 8], layout="2-1", cuts="5"),
    case("tensorflow", 2, [6], accumulation=2),
]


@pytest.mark.parametrize(("settings", "kills"), CASES)
def test_a_killed_run_ends_on_the_same_weights_bit_for_bit(tmp_path, keys, settings, kills):
    if not IMPLEMENTATIONS[settings["implementations"]].runs_on_torch:
        keys = keys | {"models": keys["models"].replace(":layered", ":hookless")}
    check_resuming(tmp_path, keys | settings, kills)


def test_powersgd_resumes_with_its_error_and_its_factors(tmp_path, keys):
    """It is killed before its first compressed step, and twice after that."""
    keys = keys | {"models": keys["models"].replace(":layered", ":wide"), "warmup_steps": 3}
    keys |= {"implementations": "ddp", "workers": 2, "compression": "powersgd", "verify": True}
    resumed = check_resuming(tmp_path, keys, [1, 3, 7])
    assert "followed PowerSGD's rule" in resumed.row["verified_reason"]


def test_images_with_momentum_and_channels_last_resume_and_verify(tmp_path, keys):
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(TRAIN + 9, 8, 8, 3), dtype=np.uint8)
    labels = generator.integers(3, size=len(images))
    np.savez(
        tmp_path / "images.npz",
        x_train=images[:TRAIN],
        y_train=labels[:TRAIN],
        x_test=images[TRAIN:],
        y_test=labels[TRAIN:],
    )
    keys = keys | {
        "models": keys["models"].replace(":layered", ":convolutional"),
        "datasets": str(tmp_path / "images.npz"),
        "optimizer": "sgd",
        "momentum": 0.9,
        "implementations": "ddp",
        "workers": 2,
        "verify": True,
    }
    resumed = check_resuming(tmp_path, keys, [6])
    assert "channels-last" in resumed.result["tuning"]
    assert resumed.row["verified"] is True


def test_whatever_the_forward_pass_and_the_dataset_draw_or_change_carries_over(tmp_path, keys):
    file = keys["models"].removesuffix(":layered")
    keys = keys | {"models": f"{file}:restless", "datasets": f"{file}:jittered"}
    check_resuming(tmp_path, keys | {"implementations": "pytorch"}, [6])


def test_the_clock_counts_each_step_once_and_nothing_else(tmp_path, keys):
    """Cold steps, evaluations and saves each take far longer than all the steps together."""
    keys = keys | {"implementations": "ddp", "workers": 2, "target": 0.01}
    run = Run(tmp_path / "out", **keys, save_every=3 * STEP_SECONDS)
    # The first step is slow, and so a checkpoint follows it. Step 8 ends an epoch.
    run.killed(made_up_time=True, kill_after=5, passes_later=2)
    assert checkpoints.saved_steps(run.folder) == [5, 2]
    run.killed(made_up_time=True, kill_after=8)
    run.finished(made_up_time=True)

    def seconds_at(step):
        return 2 * COLD_SECONDS + (step - 2) * STEP_SECONDS

    assert run.result["restarts"] == 2
    assert run.result["timed_seconds"] == (STEPS - 2) * STEP_SECONDS
    assert run.result["training_seconds"] == seconds_at(STEPS)
    assert run.result["seconds_to_target"] == seconds_at(4)
    assert run.result["disturbed"] is None
    curve = [(point["step"], point["seconds"]) for point in run.curve]
    assert curve == [(step, seconds_at(step)) for step in (4, 8, 12)]
    step_times = records.read(run.folder / "steps.json")["steps"]
    assert step_times == [[step, STEP_SECONDS] for step in range(3, STEPS + 1)]


def test_a_point_after_the_checkpoint_is_not_repeated_and_a_pause_is_not_forgotten(tmp_path, keys):
    run = Run(tmp_path / "out", **keys, implementations="pytorch", save_every=50 * STEP_SECONDS)
    # Its only checkpoints follow the two cold steps and the pause. It is killed in step 10.
    run.killed(made_up_time=True, paused=60, kill_after=4, passes_later=5)
    assert checkpoints.saved_step(run.folder) == 4
    assert [point["step"] for point in run.curve] == [4, 8]
    run.finished(made_up_time=True)
    (disturbed,) = (run.folder / REPLACED).iterdir()
    result = records.read(disturbed / "result.json")
    assert (result["restarts"], result["disturbed"]) == (
        1,
        "suspended for 60 s of the 70 s measured",
    )
    assert [it["step"] for it in records.read_lines(disturbed / "metrics.jsonl")] == [4, 8, 12]
    # The repeat is a new run, which owes nothing to the checkpoints of the disturbed one.
    assert (run.result["restarts"], run.result["disturbed"]) == (0, None)
    assert not list(run.folder.rglob(checkpoints.FOLDER))


def test_a_failed_save_or_a_damaged_checkpoint_loses_nothing(tmp_path, keys):
    keys = keys | {"implementations": "ddp", "workers": 2}
    plain = Run(tmp_path / "plain", **keys).finished()
    run = Run(tmp_path / "resumed", **keys, save_every=AT_EVERY_CHANCE)

    def drafts():
        return list((run.folder / checkpoints.FOLDER).glob("draft-*"))

    run.killed(kill_after=3, kill_in_save=True)
    assert checkpoints.saved_steps(run.folder) == [3, 2] and drafts()

    run.attempt(kill_after=6, full_disk=True)
    assert run.result["status"] == "failed"
    assert "a checkpoint could not be written" in run.result["reason"]
    assert "No space left" in run.result["reason"]
    assert checkpoints.saved_steps(run.folder) == [6, 5] and not drafts()

    # The size stays the same, as it does when a node dies before its cache reaches the disk.
    file = max(checkpoints.path(run.folder, 6).glob("*.distcp"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    run.finished()
    note = "it went back to step 5, because the checkpoint of step 6 is damaged"
    assert (run.result["restarts"], run.result["restart_note"]) == (2, note)
    assert_same_training(run, plain)

    def files(folder):
        """Only the logs of attempts that failed are left over."""
        names = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
        return {name for name in names if not name.startswith("logs/")}

    assert files(run.folder) == files(plain.folder) | {"added-spec.json"}


def test_a_checkpoint_from_another_environment_is_not_mixed_in(tmp_path, keys, monkeypatch):
    run = Run(tmp_path / "out", **keys, implementations="pytorch", save_every=AT_EVERY_CHANCE)
    run.killed(kill_after=6)
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    # It is stopped before it has a checkpoint of its own, and so the old ones are still there.
    run.killed(kill_after=6)
    assert checkpoints.saved_steps(run.folder) == [6, 5]
    run.finished()
    assert run.result["restarts"] == 0
    assert run.result["restart_note"] == (
        "it started afresh, because the checkpoint of step 6 was made with different "
        "environment variables"
    )
    assert [point["step"] for point in run.curve] == [4, 8, 12]


def test_save_every_may_be_changed_and_is_no_part_of_a_runs_identity(tmp_path, keys):
    run = Run(tmp_path / "out", **keys, implementations="pytorch", save_every=AT_EVERY_CHANCE)
    folder = run.killed(kill_after=6).folder
    run.keys["save_every"] = "30min"
    result = run.finished().result
    assert (run.folder, result["restarts"], load_task(folder).save_every) == (folder, 1, 1800)
    del run.keys["save_every"]
    assert run.finished().result == result


def test_every_built_in_trainer_has_a_case():
    trainers = {name for name, it in IMPLEMENTATIONS.items() if it.trains}
    assert {case.values[0]["implementations"] for case in CASES} == trainers


def test_a_plug_in_resumes_only_if_it_says_so(tmp_path, keys, monkeypatch):
    copied = replace(IMPLEMENTATIONS["ddp"], name="copied", trainer="mine:Mine")
    monkeypatch.setitem(IMPLEMENTATIONS, "copied", copied)
    monkeypatch.setitem(IMPLEMENTATIONS, "able", replace(copied, name="able", resumes=True))
    study = Study(**keys, implementations=["ddp", "copied", "able"], workers=2, save_every="1min")
    plan = make_plan(study, describe_site("local"), tmp_path)
    (warning,) = [note for note in plan.notes if "cannot resume" in note]
    assert warning.startswith("copied cannot")
    intervals = {task.config.implementation: task.save_every for task in plan.runs}
    assert intervals == {"ddp": 60, "copied": None, "able": 60}
    (note,) = planners.notes_on_saving(study)
    assert note.startswith("copied cannot resume from a checkpoint")
