"""`ddlbench tune`: its space, its budget, and whole searches of real and invented launches."""

import json
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import (
    ROOT,
    ask,
    benchmark,
    ddlbench,
    forked_ranks,
    jobs_that_end_at_once,
    partition_in_state,
    wait_for,
    write_study,
    write_workload,
)

from ddlbench import InputError, Study, notebook
from ddlbench.advisor.step import predict
from ddlbench.analysis.results import rows
from ddlbench.analysis.sections import Analysis
from ddlbench.app import workflow
from ddlbench.app.search.rounds import Search
from ddlbench.core import folder as folders
from ddlbench.core import records, search_record
from ddlbench.core.tasks import ProfileTask, RunTask, TrialTask, load_task
from ddlbench.launch import execution, pacing
from ddlbench.launch.queue import Queue

#: For the invented launches. In those, `allreduce` turns out to be the fastest.
PREDICTED_RATES = {"ddp": 2200, "allreduce": 2000, "fsdp": 1800, "gpipe-dist": 1500}

#: It runs out of memory on more than three samples, but only in runs and trials.
HUNGRY = """
import sys, torch
from net import mlp

class Hungry(torch.nn.Module):
    def forward(self, x):
        is_timed = any("runs/" in it or "trials/" in it for it in sys.argv)
        if self.training and len(x) > 3 and is_timed:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return x

def make(shape, classes):
    return mlp(shape, classes).append(Hungry())
"""


@pytest.fixture(scope="module")
def keys(workload):
    given = {key: it for key, it in workload.items() if key not in ("repeats", "breakdown")}
    return given | {"autotune": True, "budget": "1h", "workers": 2, "batch_size": 16, "steps": 5}


def space(**keys):
    return [task.config for task in workflow.plan_study(Study(**keys)).space]


def held_seconds(out):
    """The device time that the tasks' own records show, without asking the search."""
    total = 0
    for result in out.glob("*/*/result.json"):
        outcome = records.read(result)
        noted = records.read(result.with_name("started.json")) or {}
        ended_at = max(outcome["ended_at"], noted.get("ended_at", 0))
        total += load_task(result.parent).config.workers * (ended_at - outcome["started_at"])
    return total


def search_text(out, public=False):
    return "\n".join(map(str, Analysis(out, public=public).search()))


# The space.


def test_the_search_varies_how_the_work_is_done_and_never_the_work(keys):
    configs = space(
        **keys | {"workers": [1, 2], "models": "resnet20", "datasets": "cifar10"}, synthetic=True
    )
    names = {it.implementation for it in configs}
    assert names >= {"pytorch", "ddp", "fsdp", "gpipe-dist", "pipedream-flush", "mesh"}
    assert names.isdisjoint({"pipedream", "pipedream-2bw", "script"})
    assert {it.implementation for it in configs if it.workers == 1} == {"pytorch"}
    for key in ("accumulation", "microbatches", "checkpoint", "sharding"):
        assert len({getattr(it, key) for it in configs} - {None}) > 1
    work = {
        (it.global_batch, it.optimizer, it.lr, it.momentum, it.precision, it.steps)
        for it in configs
    }
    assert len(work) == 1


def test_keys_that_the_study_sets_are_left_alone_and_exclusions_hold(keys):
    exclude = [
        {"implementation": "ddp", "accumulation": 1},
        {"model": keys["models"], "microbatches": 8},
    ]
    names = ["ddp", "fsdp", "gpipe-dist"]
    configs = space(**keys, implementations=names, sharding="none", exclude=exclude)
    assert {it.implementation for it in configs} == set(names)
    assert {it.sharding for it in configs if it.implementation == "fsdp"} == {"none"}
    assert {it.accumulation for it in configs if it.implementation == "ddp"} == {2, 4, 8}
    assert {it.microbatches for it in configs if it.layout} == {1, 2, 4, 16}
    assert {it.accumulation for it in space(**keys, implementations="ddp", accumulation=4)} == {4}


def test_stale_schedules_need_a_target(keys):
    learning = {key: it for key, it in keys.items() if key != "steps"} | {"epochs": 2}
    assert "pipedream" in {it.implementation for it in space(**learning, target=0.8)}
    with pytest.raises(InputError, match="competes only on time to a target"):
        space(**learning, implementations="pipedream")


def test_tensor_slices_are_predicted_from_the_sites_hardware(tmp_path):
    site = write_study(
        tmp_path / "site.yaml", gpus_per_node=4, cores_per_gpu=8, hardware="a100-40gb"
    )
    llama = {"models": str(ROOT / "examples" / "llama"), "datasets": "tokens", "batch_size": 16}
    study = Study(
        **llama, site=str(site), workers=8, implementations="mesh", autotune=True, budget="9h"
    )
    plan = workflow.plan_study(study)
    sliced = {it.config.id for it in plan.space if it.config.extra["tensor_parallel"] == 2}
    assert sliced and set(plan.estimates) <= sliced
    assert len(plan.estimates) > len(sliced) / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget": None}, "needs a budget"),
        ({"budget": "20"}, "too little for a search"),
        ({"phase": "inference"}, "only training"),
        ({"workers": 200}, "more cores than this machine has"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_anything_is_launched(
    keys, tmp_path, changes, message
):
    with pytest.raises(InputError, match=message):
        notebook.prepare(Study(**keys | changes | {"batch_size": 10}), tmp_path)
    assert not list(tmp_path.glob("jobs/*"))


def test_a_number_of_repeats_on_the_command_line_does_not_drop_the_budget(keys, tmp_path):
    file = write_study(tmp_path / "study.yaml", **keys)
    assert Study.load(file, repeats=2).budget == 3600


# Invented launches, after a real profile.


@pytest.fixture(scope="module")
def profiled(keys, tmp_path_factory):
    """A folder in which the search has made its profile, and nothing else."""
    out = tmp_path_factory.mktemp("profiled")
    study = Study(**keys | {"implementations": ["ddp", "allreduce", "fsdp", "gpipe-dist"]})
    plan = notebook.prepare(study, out)
    launches = Search(plan, out).next_round()
    assert [type(task) for task in launches.tasks] == [ProfileTask]
    with forked_ranks():
        workflow._execute(launches, out)
    return study, out


def pretend(task, out, seconds, rate):
    """Returns the device time. A launch that takes too long is stopped, as the supervisor would."""
    result = {"status": "timeout", "reason": "not finished"}
    if seconds <= task.timeout:
        result = {
            "status": "ok",
            "samples_per_second": rate,
            "step_seconds": task.config.global_batch / rate,
            "layout": "1-1" if task.config.layout else "2",
            "cuts": task.config.cuts or [],
            "environment": {"site": "local", "worker": "other"},
            "environment_id": "e",
            "platform_id": "p",
        }
    seconds = min(seconds, task.timeout + 0.5)
    task.save(out)
    records.write(out / task.path / "result.json", result | {"started_at": 0, "ended_at": seconds})
    return task.config.workers * seconds


def steady_prediction(profile, config, mesh):
    """The profile is real, and on a busy machine it can put any implementation far behind."""
    real = predict(profile, config, mesh)
    rate = PREDICTED_RATES[config.implementation] / config.passes**0.2
    return SimpleNamespace(
        seconds=config.global_batch / rate,
        memory_bytes=real.memory_bytes,
        memory_range=real.memory_range,
        usable_bytes=real.usable_bytes,
    )


@mock.patch("ddlbench.app.search.entrants.predict", steady_prediction)
def pretend_to_search(profiled, out, launch, **changes):
    """`launch` gives a task's seconds and rate. Returns the device time after the profile."""
    study, source = profiled
    if not out.exists():
        shutil.copytree(source, out)
    search = Search(notebook.prepare(Study(**study.given() | changes), out), out)
    search.resume()
    spent = 0
    while launches := search.next_round():
        spent += sum(pretend(task, out, *launch(task)) for task in launches.tasks)
    return spent


def steady(task):
    rate = {"allreduce": 3000}.get(task.config.implementation, 2000) / task.config.passes**0.2
    return 10, rate * (1 + 0.01 * (task.repeat % 2))


@pytest.mark.slow
def test_measurements_overrule_the_predictions_and_a_second_search_launches_nothing(
    profiled, tmp_path
):
    out = tmp_path / "out"
    assert pretend_to_search(profiled, out, steady) > 0
    (answer,) = Analysis(out).answers
    assert (answer.recommended.implementation, answer.verdict) == ("allreduce", "faster")
    assert answer.recommended.first_run.config.accumulation == 1
    assert pretend_to_search(profiled, out, steady) == 0
    assert Analysis(out).answers[0].recommended.config_id == answer.recommended.config_id


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_budget_holds_however_long_the_launches_take(profiled, tmp_path, seed):
    draw = random.Random(seed)
    budget = draw.choice([150, 300, 700])

    def erratic(task):
        return draw.choice([6, 6, 9, 14, 10_000]), 2000 * draw.lognormvariate(0, 0.1)

    out = tmp_path / "out"
    spent = held_seconds(profiled[1])
    for _ in range(3):  # Running it again tries the failures again, from the same budget.
        spent += pretend_to_search(profiled, out, erratic, budget=budget)
    assert held_seconds(profiled[1]) < spent <= budget
    assert search_record.spent_seconds(search_record.read(out)) >= spent


@pytest.mark.slow
def test_an_undecided_search_stops_at_its_budget_and_goes_on_with_a_larger_one(profiled, tmp_path):
    draw = random.Random(0)

    def noisy(task):
        return 10, 2000 * draw.lognormvariate(0, 0.3)

    out = tmp_path / "out"
    pretend_to_search(profiled, out, noisy, budget=400)
    assert 300 < search_record.spent_seconds(search_record.read(out)) <= 400
    assert "The budget does not allow" in " ".join(map(str, Analysis(out).answer_in_words()))
    earlier = {row["run_id"]: row["samples_per_second"] for row in rows(out)}
    assert 0 < pretend_to_search(profiled, out, noisy, budget=600) <= 300
    assert earlier.items() < {row["run_id"]: row["samples_per_second"] for row in rows(out)}.items()


@pytest.mark.slow
def test_changing_the_study_and_changing_it_back_loses_nothing(profiled, tmp_path):
    out = tmp_path / "out"
    pretend_to_search(profiled, out, steady)
    before = rows(out)
    assert pretend_to_search(profiled, out, steady, lr=0.123) > 0
    assert pretend_to_search(profiled, out, steady) == 0
    assert rows(out) == before


@pytest.mark.slow
def test_the_answer_names_a_setting_that_all_the_finalists_share(profiled, tmp_path):
    out = tmp_path / "out"
    pretend_to_search(profiled, out, steady, implementations=["ddp", "allreduce"], accumulation=4)
    assert Analysis(out).answers[0].recommended.label.name.startswith("allreduce (accumulation 4)")


@pytest.mark.slow
def test_a_run_that_the_budget_cuts_short_says_so_and_may_yet_win(profiled, tmp_path):
    def stumbling(task):
        seconds, rate = steady(task)
        return 200 if task.repeat and task.config.implementation == "allreduce" else seconds, rate

    out = tmp_path / "out"
    changes = {"implementations": ["ddp", "allreduce"], "accumulation": 1}
    pretend_to_search(profiled, out, stumbling, budget=400, **changes)
    (reason,) = [row["reason"] for row in rows(out) if row["status"] == "timeout"]
    assert "all that the budget allowed" in reason
    assert [it.may_yet_win for it in Analysis(out).answers[0].left_out] == [True]
    pretend_to_search(profiled, out, stumbling, budget="2h", **changes)
    assert Analysis(out).answers[0].recommended.implementation == "allreduce"


@pytest.mark.slow
def test_a_number_of_repeats_is_kept_to(profiled, tmp_path):
    pretend_to_search(profiled, tmp_path / "out", steady, repeats=4)
    assert {row.finished for row in Analysis(tmp_path / "out").tables.configurations} == {4}


# Real launches.


@pytest.mark.slow
def test_the_command_searches_and_reports_and_the_notebooks_go_on_with_it(keys, tmp_path):
    given = {key: it for key, it in keys.items() if key != "autotune"}
    names = ["ddp", "gpipe-dist", "pipedream"]
    file = write_study(tmp_path / "study.yaml", **given | {"implementations": names})
    out = tmp_path / "out"
    with forked_ranks():
        done = ddlbench("tune", file, "--out", out, "--set", "repeats=2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert held_seconds(out) <= search_record.spent_seconds(search_record.read(out))
    (answer,) = json.loads((out / "answer.json").read_text())["answers"]
    finished = [row for row in rows(out) if row["config_id"] == answer["config_id"]]
    assert [(row["status"], row["verified"]) for row in finished] == [("ok", True)] * 2
    page = (out / "report.html").read_text()
    assert "The search has used" in page and "competes only on time to a target" in page
    assert str(Path(keys["models"]).parent) not in search_text(out, public=True)
    assert "competes only on time to a target" in search_text(out, public=True)

    launches = len(search_record.read(out)["launches"])
    command = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "notebooks" / "3_benchmark.ipynb",
        "3.ipynb",
    ]
    with forked_ranks():
        command += ["-p", "out", out, "-p", "repeats", "3"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert len(search_record.read(out)["launches"]) > launches
    assert sum(row["config_id"] == answer["config_id"] for row in rows(out)) == 3


@pytest.mark.slow
def test_it_learns_from_running_out_of_memory(keys, tmp_path):
    own = write_workload(tmp_path)
    (tmp_path / "hungry.py").write_text(HUNGRY)
    changes = {"models": f"{tmp_path}/hungry.py:make", "datasets": own["datasets"], "repeats": 1}
    out = tmp_path / "out"
    results = benchmark(out, **keys | changes, implementations=["ddp", "allreduce"])
    assert results and all(row["status"] == "ok" and row["accumulation"] >= 4 for row in results)
    (workload,) = search_record.read(out)["workloads"]
    exhausted = [it for it in workload["tried"] if it["problem"] == "out_of_memory"]
    assert 1 <= len(exhausted) <= 3  # Four configurations have passes that are too large.
    assert "as much memory as one that ran out of it" in search_text(out)


@pytest.mark.slow
def test_a_launch_that_hangs_cannot_overrun_the_budget(keys, tmp_path):
    own = write_workload(tmp_path, "faulty")
    (tmp_path / "FAULT").write_text("time.sleep(3600)")
    changes = {"models": own["models"], "datasets": own["datasets"], "budget": 32, "workers": 1}
    out = tmp_path / "out"
    benchmark(out, **keys | changes)
    assert "all that the budget allowed" in search_text(out)
    assert 10 < held_seconds(out) <= 32


@pytest.mark.slow
def test_a_race_to_a_target_has_short_trials_and_only_its_finalists_train_to_the_end(
    keys, tmp_path
):
    race = {key: it for key, it in keys.items() if key != "steps"}
    race |= {"implementations": ["ddp", "pipedream"], "epochs": 4, "lr": 0.3, "repeats": 1}
    benchmark(tmp_path, **race, target=0.5)
    (answer,) = Analysis(tmp_path).answers
    assert answer.measure == "seconds_to_target"
    tasks = [load_task(tmp_path / path) for path in folders.plan(tmp_path)["tasks"]]
    trials = [folders.outcome(tmp_path / it.path) for it in tasks if isinstance(it, TrialTask)]
    assert trials and all(it["status"] == "ok" and it.get("score") is None for it in trials)
    assert all(it.config.epochs == 4 for it in tasks if isinstance(it, RunTask))


@pytest.mark.slow
@pytest.mark.needs("slurm")
class TestDetached:
    EXPECTED = (("allreduce", "ok", 2), ("ddp", "ok", 2))

    @pytest.fixture
    def study(self, lab, keys, tmp_path):
        """Each job is made to outlast the look at the queue that follows its submission."""
        site = tmp_path / "site.yaml"
        pause = f"setup: sleep {pacing.SCHEDULING_SECONDS}\n"
        site.write_text((lab / "site.yaml").read_text() + pause)
        changes = {"site": str(site), "workers_per_node": 1, "repeats": 1, "verify": False}
        changes |= {"implementations": ["ddp", "allreduce"], "accumulation": 1}
        return Study(**keys | changes)

    @pytest.fixture
    def profiled(self, study, tmp_path):
        """The folder after the profile. The test then does the work of the last job."""
        out = tmp_path / "out"
        with forked_ranks(), partition_in_state("down"):
            notebook.benchmark(study, out, detach=True)
            Queue(out).drop_report_job()
        wait_for(lambda: not ask("squeue", "-h"))
        return out

    def outcomes(self, out):
        return tuple(sorted((it["implementation"], it["status"], it["nodes"]) for it in rows(out)))

    def test_it_goes_on_from_job_to_job(self, study, tmp_path):
        out = tmp_path / "out"
        with forked_ranks():
            notebook.benchmark(study, out, detach=True)
        assert not rows(out)
        wait_for(lambda: (out / "report.html").exists() and not ask("squeue", "-h"), seconds=300)
        log = (out / "jobs" / "report.log").read_text()
        assert self.outcomes(out) == self.EXPECTED, log
        assert log.count("Another job will write its report") >= 2  # After the profile and trials.

    def test_a_round_that_ends_at_once_is_not_the_last(self, profiled):
        with jobs_that_end_at_once():
            assert workflow.finish(profiled)
        assert self.outcomes(profiled) == self.EXPECTED

    def test_it_ends_with_a_report_if_slurm_takes_no_more_jobs(self, study, profiled):
        with partition_in_state("inactive"):
            assert workflow.finish(profiled)
        assert not rows(profiled)
        assert "sbatch refused the job" in search_text(profiled)
        for text in (search_text(profiled), ddlbench("status", profiled).stdout):
            assert "Once Slurm takes such jobs, run the study again" in text
        with jobs_that_end_at_once():
            notebook.benchmark(study, profiled, detach=True)
        assert self.outcomes(profiled) == self.EXPECTED
        assert "It is over." in ddlbench("status", profiled).stdout

    def test_the_budget_is_not_blamed_if_the_next_last_job_is_refused(self, profiled, monkeypatch):
        with ExitStack() as outage:
            # This is called after the round's jobs are submitted, and before the last one is.
            monkeypatch.setattr(
                execution,
                "drop_hopeless_jobs",
                lambda queue: outage.enter_context(partition_in_state("inactive")),
            )
            assert workflow.finish(profiled)
            Queue(profiled).cancel("the test is over")
        for text in (search_text(profiled), ddlbench("status", profiled).stdout):
            assert "has not come to its end" in text and "budget" not in text
            assert "in 1 launch. Its latest round may take up to" in text
