"""`make gpu-check`: its whole path on the stand-in for CUDA, and parts that go wrong."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import venv
from dataclasses import replace
from pathlib import Path

import cuda_stand_in
import psutil
import pytest
from gpu_check import ratios, sizes
from gpu_check.part import Settings, Workspace
from helpers import restore_signals, wait_for

ROOT = Path(__file__).parents[1]
#: ddlbench or its tests need these, but the check must not.
ABSENT = ("yaml", "pandas", "psutil", "pydantic", "torchgpipe", "hypothesis", "scipy", "tqdm")
ON_A_GPU = Settings(is_small=False, tests="", has_bf16=True, is_real_gpu=True)


def make(options, environment, python=sys.executable):
    command = ["make", "gpu-check", f"PYTHON={python}", f"OPTIONS={options}"]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture
def scratch():
    """A DataLoader makes a socket in TMPDIR, and pytest's folders are too deep for that."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.slow
@pytest.mark.needs("cuda_stand_in")
def test_the_whole_check_runs_on_the_stand_in_and_never_passes_for_a_gpu(
    stand_in, scratch, tmp_path
):
    absent, out = tmp_path / "absent", tmp_path / "out.json"
    absent.mkdir()
    for name in ABSENT:
        (absent / f"{name}.py").write_text(f"raise ModuleNotFoundError(name='{name}')")
    environment = cuda_stand_in.environment(stand_in, 1)
    environment["PYTHONPATH"] += f":{absent}"
    environment |= {"TMPDIR": str(scratch), "NCCL_DEBUG": "WARN", "UNRELATED": "not for the file"}

    done = make(f"--small --tests batches_made_on_the_gpu --out {out}", environment)

    assert done.returncode == 0, done.stdout + done.stderr
    assert str(out) in done.stdout and "not on a GPU" in done.stdout
    assert "not for the file" not in out.read_text()
    assert not list(scratch.glob("gpu-check-*"))
    results = json.loads(out.read_text())
    assert results["status"] == "ok" and results["options"]["small"]
    assert "not on a GPU" in results["notice"]
    hardware, bare_loop, tutorial, predictions, tests = results["parts"].values()
    assert [device["name"] for device in hardware["devices"]] == ["CUDA stand-in (not a GPU)"]
    assert hardware["variables"]["NCCL_DEBUG"] == "WARN"
    assert all(hardware["versions"][name] for name in ("python", "torch", "cuda", "nccl"))
    assert (bare_loop["target"], bare_loop["size"]["precision"]) == (0.98, "bf16")
    assert tutorial["target"] == 3 and tutorial["samples_per_second"] > 0
    for part in (bare_loop, tutorial):
        assert part["ratio"] > 0 and part["target_met"] is None
    (comparison,) = predictions["comparisons"]
    for error, figure in (("step_time_error", "step_seconds"), ("memory_error", "memory_bytes")):
        predicted, measured = comparison[f"predicted_{figure}"], comparison[f"measured_{figure}"]
        assert measured + comparison[error] * measured == pytest.approx(predicted)
    assert [test["outcome"] for test in tests["tests"].values()] == ["passed", "passed"]


@pytest.mark.slow
def test_a_machine_without_a_gpu_gets_a_clear_message_and_no_file(tmp_path):
    done = make(f"--out {tmp_path}/out.json", os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert "torch sees no GPU" in done.stderr or "built without CUDA" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_python_without_torch_gets_a_clear_message(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    done = make(f"--out {tmp_path}/out.json", os.environ, python=tmp_path / "bare/bin/python")
    assert done.returncode != 0
    assert "has no torch and no torchvision and no pytest" in done.stderr


@pytest.mark.parametrize(
    ("out", "message"), [("mine", "exists already"), ("mine/out.json", "cannot be written")]
)
def test_a_file_that_cannot_be_used_is_refused_before_any_work(tmp_path, out, message):
    (tmp_path / "mine").write_text("mine")
    done = make(f"--out {tmp_path / out}", os.environ)
    assert done.returncode != 0 and message in done.stderr and "Running" not in done.stdout
    assert (tmp_path / "mine").read_text() == "mine"


# Targets.


@pytest.mark.parametrize(
    ("changes", "measured", "is_met"),
    [
        ({}, [0.97, 1.01], True),
        ({}, [0.95, 0.99], False),
        ({"is_real_gpu": False}, [2, 2], None),
        ({"is_small": True}, [2, 2], None),
        ({"has_bf16": False}, [2, 2], None),
    ],
)
def test_a_target_is_judged_only_on_a_gpu_at_its_own_size(tmp_path, changes, measured, is_met):
    settings, workspace = replace(ON_A_GPU, **changes), Workspace(tmp_path)
    workspace.create(settings)
    ratios.judge(workspace, measured, sizes.of_bare_loop(settings), 0.98, "bf16")
    findings = workspace.findings
    assert findings["target_met"] is is_met
    assert ("failure" in findings) == (is_met is False)
    assert [findings["lowest"], findings["highest"]] == measured


# Parts that go wrong. The real check runs them in place of its own.

PARTS = """
import os, signal, subprocess, sys, time
from pathlib import Path

def leave_a_process(workspace):
    # Like a rank, it has a session of its own. It is also an orphan, and ignores SIGTERM.
    script = "trap '' TERM; sleep 600 >/dev/null & echo $!"
    pid = subprocess.check_output(["sh", "-c", script], start_new_session=True)
    workspace.note(left=int(pid))

def works(workspace):
    workspace.note(answer=42)

def raises(workspace):
    leave_a_process(workspace)
    raise RuntimeError("no kernel image")

def crashes(workspace):
    leave_a_process(workspace)
    os.kill(os.getpid(), signal.SIGKILL)

def exits(workspace):
    leave_a_process(workspace)
    os._exit(3)

def hangs(workspace):
    leave_a_process(workspace)
    Path("hanging").touch()
    time.sleep(600)

def tells_secrets(workspace):
    print(os.environ["HF_TOKEN"], os.environ["https_proxy"])
    raise RuntimeError(os.environ["HF_TOKEN"])

def tests(workspace):
    from gpu_check import device_tests
    device_tests.run(workspace, Path.cwd())
"""
DRIVER = """
import sys
from pathlib import Path
from gpu_check.check import Part, check

shares = {name: float(share) for name, share in (it.split("=") for it in sys.argv[1:])}
parts = [Part(name=name, function=f"parts:{name}", share=it) for name, it in shares.items()]
sys.exit(check(parts, Path("out.json"), sum(shares.values()), is_small=False, tests=""))
"""


def start_check(folder, **seconds_by_part):
    (folder / "parts.py").write_text(PARTS)
    shares = [f"{name}={seconds}" for name, seconds in seconds_by_part.items()]
    return subprocess.Popen(
        [sys.executable, "-c", DRIVER, *shares],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks'}"},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=restore_signals,
    )


def failed_check(process, folder):
    """The parts' outcomes, and what was printed."""
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 1
    parts = json.loads((folder / "out.json").read_text())["parts"]
    assert not any(psutil.pid_exists(part["left"]) for part in parts.values() if "left" in part)
    return parts, printed


def test_a_part_that_fails_or_crashes_loses_no_other(tmp_path):
    process = start_check(tmp_path, raises=60, crashes=60, exits=60, works=60)
    parts, printed = failed_check(process, tmp_path)
    assert [(part["status"], part["cause"]) for part in parts.values()] == [
        ("failed", "RuntimeError: no kernel image"),
        ("crashed", "killed by a signal: Killed"),
        ("crashed", "exited with status 3"),
        ("ok", None),
    ]
    assert parts["crashes"]["left"] and parts["works"]["answer"] == 42
    assert "in raises" in str(parts["raises"]["logs"])
    assert "no kernel image" in printed and "The check failed" in printed


@pytest.mark.slow
def test_a_part_that_hangs_is_stopped_and_leaves_its_stack(tmp_path):
    parts, _ = failed_check(start_check(tmp_path, hangs=3, works=60), tmp_path)
    assert [part["status"] for part in parts.values()] == ["timeout", "ok"]
    assert parts["hangs"]["left"] and "in hangs" in str(parts["hangs"]["logs"])


@pytest.mark.slow
def test_a_device_test_that_hangs_is_named_and_leaves_its_stack(tmp_path):
    (tmp_path / "test_some.py").write_text("import time\ndef test_hangs(): time.sleep(600)")
    parts, printed = failed_check(start_check(tmp_path, tests=5), tmp_path)
    assert "unfinished: test_some.py::test_hangs" in printed
    assert "in test_hangs" in str(parts["tests"]["logs"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_check_keeps_what_there_is(tmp_path, number):
    process = start_check(tmp_path, works=60, hangs=60, raises=60)
    wait_for((tmp_path / "hanging").exists)
    so_far = json.loads((tmp_path / "out.json").read_text())
    process.send_signal(number)
    parts, printed = failed_check(process, tmp_path)
    assert (so_far["status"], so_far["parts"]["works"]["answer"]) == ("unfinished", 42)
    assert [part["status"] for part in parts.values()] == ["ok", "interrupted", "not_run"]
    assert parts["hangs"]["left"] and "was interrupted" in printed


def test_secrets_in_a_log_or_a_failure_do_not_reach_the_results(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    monkeypatch.setenv("https_proxy", "http://me:made-up-password@localhost:1")
    parts, printed = failed_check(start_check(tmp_path, tells_secrets=60), tmp_path)
    assert "made-up" not in json.dumps(parts) + printed
    assert parts["tells_secrets"]["logs"]["part.log"][0] == "$HF_TOKEN http://...@localhost:1"


SOME_TESTS = """
import os, pytest

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3, "bad sum"
def test_skips(): pytest.skip("no bf16")
def test_lacks_a_fixture(nothing): pass
"""
CRASHING_TESTS = """
def test_crashes(): os._exit(9)
def test_comes_too_late(): pass
"""


@pytest.mark.parametrize(
    ("source", "cause", "outcomes"),
    [
        (SOME_TESTS, "2 of 4 tests failed", "passed failed skipped failed"),
        (
            SOME_TESTS + CRASHING_TESTS,
            "exited with status 9",
            "passed failed skipped failed unfinished not_run",
        ),
        ("raise ImportError('bad sum')", "1 of 1 tests failed", "failed"),
        ("", "no test was run", ""),
    ],
    ids=["failures", "a crash", "no import", "no tests"],
)
def test_each_device_test_has_its_outcome_and_its_text(tmp_path, source, cause, outcomes):
    (tmp_path / "test_some.py").write_text(source)
    parts, _ = failed_check(start_check(tmp_path, tests=60), tmp_path)
    tests = parts["tests"].get("tests", {}).values()
    assert parts["tests"]["cause"] == cause
    assert [test["outcome"] for test in tests] == outcomes.split()
    texts = str([test.get("text") for test in tests])
    assert ("bad sum" in texts) == ("bad sum" in source)
    assert ("no bf16" in texts) == ("no bf16" in source)
