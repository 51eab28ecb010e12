"""Runs the parts one after another, each within its time, and keeps the file of results."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.records import Record
from gpu_check import privacy, processes, summary
from gpu_check.part import Settings, Workspace

#: The exit statuses besides 0.
FAILED = 1
CANNOT_RUN = 2

_POLL_SECONDS = 0.05
#: A part that did not end well gets this many of the last lines of each of its logs.
_LOG_LINES = 80


@dataclass(frozen=True, kw_only=True)
class Part:
    name: str
    #: What its process calls with a `Workspace`, as module:function.
    function: str
    #: Its share of the time limit. It also gets the time that the parts before it have left over.
    share: float


def check(parts: Sequence[Part], out: Path, seconds: float, *, is_small: bool, tests: str) -> int:
    """Returns the exit status. The first part is the one that describes the machine."""
    began = time.monotonic()
    interrupted = processes.catch_interruptions()
    results: Record = {
        "status": "unfinished",
        "notice": None,
        "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": 0,
        "options": {"small": is_small, "tests": tests, "seconds": seconds},
        "parts": {part.name: {"status": "not_run"} for part in parts},
    }
    if obstacle := _claim(out, results):
        return _refuse(obstacle)

    settings = Settings(is_small=is_small, tests=tests)
    deadline = began
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        for part in parts:
            if interrupted.is_set():
                break
            deadline += seconds * part.share / sum(each.share for each in parts)
            if deadline <= time.monotonic():
                results["parts"][part.name]["cause"] = "no time was left"
                continue
            summary.show(f"Running {part.name}, for at most {deadline - time.monotonic():.0f} s.")
            workspace = Workspace(Path(scratch, part.name))
            outcome = _run(part, workspace, settings, deadline, interrupted)
            if "obstacle" in outcome:
                out.unlink()
                return _refuse(outcome["obstacle"])
            if part is parts[0]:
                settings = _for_machine(settings, outcome)
                results["notice"] = summary.notice(outcome, is_small)
            results["parts"][part.name] = outcome
            results["seconds"] = round(time.monotonic() - began, 1)
            _write(out, results)

    is_ok = all(outcome["status"] == "ok" for outcome in results["parts"].values())
    results["status"] = "ok" if is_ok else "interrupted" if interrupted.is_set() else "failed"
    _write(out, results)
    summary.show(summary.text(privacy.without_secrets(results), out))
    return 0 if is_ok else FAILED


def _claim(out: Path, results: Record) -> str | None:
    """Write the file for the first time, or say why that cannot be done."""
    advice = 'Name another file with OPTIONS="--out FILE".'
    try:
        if out.exists():
            return f"{out} exists already. {advice}"
        _write(out, results)
    except OSError as error:
        return f"{out} cannot be written: {error.strerror}. {advice}"
    return None


def _refuse(obstacle: str) -> int:
    print(f"gpu-check: {obstacle}", file=sys.stderr)
    return CANNOT_RUN


def _write(out: Path, results: Record) -> None:
    records.write_text(out, records.dumps(privacy.without_secrets(results), indent=2))


def _for_machine(settings: Settings, hardware: Record) -> Settings:
    if not hardware.get("devices"):
        return settings
    return replace(
        settings,
        gpus=len(hardware["devices"]),
        has_bf16=hardware["has_bf16"],
        is_real_gpu=hardware["is_real_gpu"],
    )


def _run(
    part: Part,
    workspace: Workspace,
    settings: Settings,
    deadline: float,
    interrupted: threading.Event,
) -> Record:
    """The part's status, its cause, its seconds and its findings. No process of it is left."""
    began = time.monotonic()
    try:
        workspace.create(settings)
        exit_status = _wait_for(part, workspace, deadline, interrupted)
        findings = workspace.findings
    except OSError as error:  # The scratch disk may be full.
        return {"status": "failed", "cause": str(error), "seconds": 0}

    failure = findings.pop("failure", None)
    if exit_status is None and interrupted.is_set():
        status, cause = "interrupted", "the check was told to stop"
    elif exit_status is None:
        status, cause = "timeout", f"not finished after {max(deadline - began, 0):.0f} s"
    elif exit_status < 0:
        status, cause = "crashed", f"killed by a signal: {signal.strsignal(-exit_status)}"
    elif exit_status > 0:
        status, cause = "crashed", f"exited with status {exit_status}"
    else:
        status, cause = "failed" if failure else "ok", failure
    outcome = {"status": status, "cause": cause, "seconds": round(time.monotonic() - began, 1)}
    outcome |= findings
    if status != "ok":
        outcome["logs"] = _ends_of_logs(workspace.folder)
    return outcome


def _wait_for(
    part: Part, workspace: Workspace, deadline: float, interrupted: threading.Event
) -> int | None:
    """Run the part's process. Returns its exit status, or None if it had to be stopped."""
    command = [sys.executable, "-m", "gpu_check.part", part.function, str(workspace.folder)]
    variables = {
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(workspace.folder / "compiled"),
    }
    with (workspace.folder / "part.log").open("w") as log, processes.Descendants() as descendants:
        process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Ctrl-C then reaches only the check, and cannot pass for a fault of the part.
            start_new_session=True,
        )
        while process.poll() is None:
            if interrupted.wait(_POLL_SECONDS):
                return None
            if time.monotonic() > deadline:
                descendants.ask_for_stacks()
                return None
        return process.returncode


def _ends_of_logs(folder: Path) -> dict[str, list[str]]:
    """The last lines that the part and its ranks have printed, by file."""
    ends = {}
    for log in sorted(folder.rglob("*.log")):
        if log.is_file() and (lines := log.read_text(errors="replace").splitlines()):
            ends[str(log.relative_to(folder))] = lines[-_LOG_LINES:]
    return ends
