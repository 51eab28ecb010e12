"""The supervisor, with ranks that are shell scripts. test_local.py has faults in real ranks."""

import json
import os
import signal
import subprocess
import sys

import pytest
from helpers import processes_in, wait_for

from ddlbench.core import records, snapshot
from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.tasks import RunTask
from ddlbench.workloads.catalog import DATASETS

#: A rank's arguments are: WORKER rank TASK ATTEMPT.
PREAMBLE = """
task=$3 logs=$3/logs/$4 rank=$DDLBENCH_RANK
finish() {
    echo '{"format_version": 1, "status": "ok", "software_id": "", "layout": "2", "cuts": []}' \\
        > $task/result.json
}
report() {
    printf '{"format_version": 1, "status": "failed", "reason": "%s", "rank": %s}' "$1" $rank \\
        > $logs/error.json
}
"""


class Job:
    """One task of two ranks, in a study folder that has a copy of the worker."""

    def __init__(self, study, **fields):
        self.study = study
        self.task = RunTask(
            config=Config(implementation="ddp", workers=2, workers_per_node=2),
            site="local",
            processes=2,
            data=DATASETS["mnist"],
            model=Model("lenet"),
            **fields,
        )
        self.task.save(study)
        snapshot.write(study)

    def start(self, script, program="bash"):
        (self.study / "rank.sh").write_text(PREAMBLE + script)
        supervisor = [sys.executable, "-E", "-S", snapshot.path(), "launch", self.task.path]
        return subprocess.Popen(
            [*supervisor, program, "rank.sh"],
            cwd=self.study,
            env=os.environ | {"DDLBENCH_JOB": "7"},
        )

    def run(self, script, program="bash"):
        """The supervisor's exit status, and the status and reason that the task was given."""
        exit_status = self.start(script, program).wait(60)
        wait_for(lambda: processes_in(self.study) == [], seconds=10)
        result = records.read(self.study / self.task.path / "result.json")
        return exit_status, result["status"], result.get("reason")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("exit 0", "the ranks ended without leaving a result"),
        ("[ $rank = 0 ] && sleep 60; report 'KeyError: 1'; exit 1", "KeyError: 1"),
        (
            "[ $rank = 0 ] && sleep 60; printf 'hello\\n fatal: no \\n' > $logs/rank1.log; exit 3",
            "rank 1 exited with status 3; fatal: no",
        ),
        (
            # Rank 0's report is only an effect of rank 1's death.
            "[ $rank = 0 ] && report 'Connection reset' && sleep 60\n"
            "until [ -s $logs/error.json ]; do sleep 0.01; done; kill -SEGV $$",
            "rank 1 was killed by SIGSEGV",
        ),
    ],
    ids=["no result", "exception", "exit", "signal"],
)
def test_the_reason_is_that_of_the_first_rank_to_die(tmp_path, script, reason):
    assert Job(tmp_path).run(f"ulimit -c 0; {script}") == (1, "failed", reason)


def test_a_missing_python_is_unavailable(tmp_path):
    _, status, reason = Job(tmp_path).run("", program=str(tmp_path / "no-python"))
    assert status == "unavailable"
    assert "no-python" in reason


def test_slow_ranks_are_left_alone_and_stalled_ones_are_asked_for_their_stacks(tmp_path):
    script = """
        trap 'touch $logs/stack$rank' USR1
        for beat in $(seq 15); do touch $logs/heartbeat; sleep 0.2; done
        touch $logs/beating-ended
        while true; do sleep 0.05; done
    """
    _, status, reason = Job(tmp_path, stall_timeout=2).run(script)
    assert status == "timeout"
    assert reason.startswith("no progress for 2 s")
    logs = {path.name for path in tmp_path.glob("runs/*/logs/attempt1/*")}
    assert logs >= {"beating-ended", "stack0", "stack1"}


def test_a_failure_after_the_result_leaves_the_check_unfinished(tmp_path):
    script = "[ $rank = 1 ] && sleep 60; finish; report 'ValueError: late'; exit 1"
    assert Job(tmp_path, verdict="asked for").run(script) == (0, "ok", None)
    (file,) = tmp_path.glob("verdicts/*")
    verdict = json.loads(file.read_text())
    assert (verdict["verified"], verdict["is_incomplete"]) == (None, True)
    assert verdict["reason"].endswith("ValueError: late")
    assert verdict["implementation"] == "ddp"


def test_only_a_required_record_of_a_failed_profile_stops_a_task(tmp_path):
    profile = {"status": "out_of_memory", "reason": "too large"}
    records.write(tmp_path / "profiles/p/result.json", profile)
    needs_cuts = Job(tmp_path, profile="profiles/p", partition="cuts.json")
    assert needs_cuts.run("finish") == (1, "out_of_memory", "while profiling the model: too large")
    wants_layers = Job(tmp_path, profile="profiles/p", layers="layers.json")
    assert wants_layers.run("finish") == (0, "ok", None)


def test_an_interrupted_supervisor_stops_its_ranks_and_leaves_the_outcome_to_the_driver(tmp_path):
    supervisor = Job(tmp_path).start("touch started$rank; sleep 60")
    wait_for(lambda: len(list(tmp_path.glob("started*"))) == 2)
    supervisor.send_signal(signal.SIGTERM)
    assert supervisor.wait(30) == 1
    wait_for(lambda: processes_in(tmp_path) == [], seconds=10)
    assert list(tmp_path.glob("runs/*/result.json")) == []
