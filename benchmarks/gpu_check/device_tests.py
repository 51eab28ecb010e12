"""The part that runs tests/device, and stores each test's outcome as soon as it is known."""

import os
from pathlib import Path

import pytest

from ddlbench.core.records import Record
from gpu_check.part import Workspace

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "device"


def run(workspace: Workspace, folder: Path = FOLDER) -> None:
    # The user's plug-ins and options are not meant for these tests.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ.pop("PYTEST_PLUGINS", None)
    arguments = [
        str(folder),
        # tests/conftest.py needs all of ddlbench's dependencies.
        f"--confcutdir={folder}",
        f"--basetemp={workspace.folder / 'pytest'}",
        # The long form would print every function's arguments, and the environment may be one.
        "--tb=short",
        "--color=no",
        *("-p", "no:cacheprovider"),
        *("-k", workspace.settings.tests),
    ]
    recorder = _Recorder(workspace)
    exit_status = pytest.main(arguments, plugins=[recorder])
    outcomes = [test["outcome"] for test in recorder.tests.values()]
    if "failed" in outcomes:
        workspace.note(failure=f"{outcomes.count('failed')} of {len(outcomes)} tests failed")
    elif exit_status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        workspace.note(failure=f"pytest ended with {pytest.ExitCode(exit_status).name}")
    elif "passed" not in outcomes:
        workspace.note(failure="no test was run")


class _Recorder:
    """A plug-in of pytest. An outcome is passed, failed, skipped, unfinished or not_run."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.tests: dict[str, Record] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._update(report.nodeid, outcome="failed", text=report.longreprtext.splitlines())

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._update(item.nodeid, outcome="not_run")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._update(nodeid, outcome="unfinished", seconds=0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """This is called for a test's set-up, for the test itself, and for its teardown."""
        test = self.tests[report.nodeid]
        changes: Record = {"seconds": round(test["seconds"] + report.duration, 2)}
        if report.failed:
            lines = [*report.longreprtext.splitlines(), *report.capstderr.splitlines()]
            changes |= {"outcome": "failed", "text": test.get("text", []) + lines}
        elif report.skipped and isinstance(report.longrepr, tuple):
            _file, _line, reason = report.longrepr
            changes |= {"outcome": "skipped", "text": [reason.removeprefix("Skipped: ")]}
        elif report.when == "call":
            changes["outcome"] = report.outcome
        self._update(report.nodeid, **changes)

    def _update(self, name: str, **changes: object) -> None:
        self.tests.setdefault(name, {}).update(changes)
        self.workspace.note(tests=self.tests)
