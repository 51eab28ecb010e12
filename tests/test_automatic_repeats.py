"""`repeats: auto`: which runs it adds, where it stops, and that it resumes and works detached."""

import json
from collections import Counter

import pytest
from helpers import (
    ask,
    benchmark,
    forked_ranks,
    jobs_that_end_at_once,
    partition_in_state,
    wait_for,
    write_workload,
)

from ddlbench import InputError, Study, notebook
from ddlbench.analysis.results import rows
from ddlbench.analysis.sections import Analysis
from ddlbench.app import rounds, workflow
from ddlbench.core import records
from ddlbench.study.parameters import MOST_AUTOMATIC_REPEATS

LAUNCH_SECONDS = 100
#: Each implementation's rate, by repeat. The first two are close, and the last is far behind.
RATES = {
    "ddp": lambda repeat: 200 + 8 * (repeat % 2),
    "allreduce": lambda repeat: 196 - 8 * (repeat % 2),
    "pytorch": lambda repeat: 100 + 4 * (repeat % 2),
}


@pytest.fixture
def keys(workload):
    return workload | {
        "implementations": list(RATES),
        "workers": 2,
        "steps": 3,
        "repeats": "auto",
        "verify": False,
    }


def pretend_to_run(tasks, out, rates=RATES, **changes):
    for task in tasks:
        result = {
            "status": "ok",
            "samples_per_second": rates[task.config.implementation](task.repeat),
            "layout": str(task.config.workers),
            "cuts": [],
            "environment_id": "e",
            "platform_id": "p",
            "started_at": 1000.0 * task.repeat,
            "ended_at": 1000.0 * task.repeat + LAUNCH_SECONDS,
        }
        records.write(out / task.path / "result.json", result | changes)


def pretend_to_go_on(keys, out, rates=RATES):
    plan = notebook.prepare(Study(**keys), out)
    pretend_to_run(plan.to_do(out), out, rates)
    while True:
        added = rounds.next_round(plan, out)
        rounds.add(added, plan, out)
        if not added.tasks:
            return plan
        pretend_to_run(added.tasks, out, rates)


def launches(out):
    return dict(Counter(row["implementation"] for row in rows(out)))


def words(out):
    return repr(Analysis(out).answer_in_words())


def test_only_what_can_change_the_answer_is_repeated_until_it_is_decided(keys, tmp_path):
    pretend_to_go_on(keys, tmp_path)
    counts = launches(tmp_path)
    assert counts["pytorch"] == 2 and counts["ddp"] == counts["allreduce"] > 2
    assert "Use ddp on 2 workers" in words(tmp_path)
    seeds = {(row["repeat"], row["seed"]) for row in rows(tmp_path)}
    assert sorted(seeds) == [(repeat, repeat) for repeat in range(counts["ddp"])]


def test_planning_again_keeps_the_added_repeats_and_adds_none(keys, tmp_path):
    pretend_to_go_on(keys, tmp_path)
    before = sorted(row["run_id"] for row in rows(tmp_path))
    pretend_to_go_on(keys, tmp_path)
    assert sorted(row["run_id"] for row in rows(tmp_path)) == before


def test_the_budget_is_kept_and_raising_it_goes_on(keys, tmp_path):
    # The first launches take 1,000 device-seconds, and each further repeat of the pair 400.
    plan = pretend_to_go_on(keys | {"budget": 1799}, tmp_path)
    assert launches(tmp_path) == {"ddp": 3, "allreduce": 3, "pytorch": 2}
    assert rounds.spent_seconds(plan, tmp_path) == 1400
    assert "undecided" in words(tmp_path)
    assert "23.3 min of its 30 min of device time are spent" in words(tmp_path)
    pretend_to_go_on(keys | {"budget": "10h"}, tmp_path)
    assert "Use ddp" in words(tmp_path) and "budget" not in words(tmp_path)


def test_without_a_budget_there_is_a_limit(keys, tmp_path):
    noisy = dict.fromkeys(RATES, lambda repeat: 100) | {"ddp": lambda repeat: (50, 200)[repeat % 2]}
    pretend_to_go_on(keys | {"implementations": ["ddp", "pytorch"]}, tmp_path, noisy)
    assert set(launches(tmp_path).values()) == {MOST_AUTOMATIC_REPEATS}
    assert "set one to go on" in words(tmp_path)


@pytest.mark.parametrize(("status", "planned"), [("cancelled", 2), ("timeout", 3)])
def test_a_round_that_did_not_finish(keys, tmp_path, status, planned):
    plan = notebook.prepare(Study(**keys), tmp_path)
    pretend_to_run(plan.runs, tmp_path)
    added = rounds.next_round(plan, tmp_path)
    rounds.add(added, plan, tmp_path)
    pretend_to_run(added.tasks, tmp_path, status=status, samples_per_second=None)
    assert not rounds.next_round(plan, tmp_path).tasks
    notebook.prepare(Study(**keys), tmp_path)
    assert launches(tmp_path)["ddp"] == planned


def test_it_stops_if_new_runs_would_not_be_pooled_with_the_old(keys, tmp_path):
    plan = notebook.prepare(Study(**keys), tmp_path)
    pretend_to_run(plan.runs, tmp_path)
    added = rounds.next_round(plan, tmp_path)
    rounds.add(added, plan, tmp_path)
    pretend_to_run(added.tasks, tmp_path, environment_id="upgraded")
    stopped = rounds.next_round(plan, tmp_path)
    assert not stopped.tasks and "software or hardware has changed" in stopped.why_stopped


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"repeats": "atuo"}, '"atuo" is not a number or auto'),
        ({"repeats": 0}, "repeats"),
        ({"margin": 5}, "write it as 5% or 0.05"),
        ({"margin": 0}, "between 0 and 1"),
        ({"budget": "1h30m"}, "write a time such as 20h"),
    ],
)
def test_bad_keys_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Study(**changes)


def test_the_keys_read_as_people_type_them_and_a_fixed_number_drops_the_budget(keys):
    study = Study(repeats="Auto", margin="2.5 %", budget="20h")
    assert (study.repeats, study.margin, study.budget) == ("auto", 0.025, 72_000)
    assert Study(**study.given()) == study
    assert Study.load("quickstart").budget and not Study.load("quickstart", repeats=1).budget
    (note,) = workflow.plan_study(Study(**keys | {"repeats": 2, "budget": "1h"})).notes
    assert note.startswith("WARNING: budget")


def with_a_close_call(tmp_path, **keys):
    """The keys of a study whose first launches have run, and have been made to contradict each
    other. Each is said to have taken 1,000 s, and the budget leaves room for one more pair."""
    keys |= {"implementations": "pytorch", "accumulation": [1, 2], "steps": 3}
    keys = write_workload(tmp_path) | keys | {"verify": False}
    out = tmp_path / "out"
    for row in benchmark(out, **keys | {"repeats": 2}):
        folder = out / "runs" / row["run_id"]
        result = records.read(folder / "result.json")
        rate = (1, 1e7)[(row["repeat"] + row["accumulation"]) % 2]
        times = {"started_at": 0, "ended_at": 1000}
        records.write(folder / "result.json", result | times | {"samples_per_second": rate})
        (folder / "started.json").unlink()
    return keys | {"repeats": "auto", "budget": 6000}


@pytest.mark.slow
def test_a_real_round_on_this_machine(tmp_path, capsys):
    runs = benchmark(tmp_path / "out", **with_a_close_call(tmp_path))
    assert [run["status"] for run in runs] == ["ok"] * 6
    assert "is undecided. Repeating pytorch" in capsys.readouterr().out
    assert "budget does not allow" in words(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.needs("slurm")
def test_a_detached_study_adds_its_own_round_and_then_reports(lab, tmp_path):
    out = tmp_path / "out"
    keys = with_a_close_call(tmp_path, site="slurm")
    # While a job is open, no round can be added. So it is the study's last job that has to.
    result = out / "runs" / rows(out)[0]["run_id"] / "result.json"
    known = result.read_text()
    result.unlink()
    with forked_ranks(), partition_in_state("down"):
        notebook.benchmark(Study(**keys), out, detach=True)
        result.write_text(known)
        assert len(rows(out)) == 4

    wait_for(lambda: (out / "report.html").exists() and not ask("squeue", "-h"), 300)
    assert [row["status"] for row in rows(out)] == ["ok"] * 6
    (answer,) = json.loads((out / "answer.json").read_text())["answers"]
    assert [entry["finished"] for entry in answer["ranking"]] == [3, 3]


@pytest.mark.slow
@pytest.mark.needs("slurm")
def test_detached_jobs_that_end_at_once_are_followed_by_the_next_round(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "MOST_AUTOMATIC_REPEATS", 3)
    out = tmp_path / "out"
    keys = with_a_close_call(tmp_path, site="slurm")
    result = out / "runs" / rows(out)[0]["run_id"] / "result.json"
    result.unlink()
    with jobs_that_end_at_once():
        notebook.benchmark(Study(**keys | {"budget": None}), out, detach=True)
    assert [row["status"] for row in rows(out)] == ["ok"] * 6
