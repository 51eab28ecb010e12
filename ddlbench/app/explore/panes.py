"""The panes of the Watch tab. Each shows one side of a study, and is drawn only while seen."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from html import escape
from typing import Any, Protocol

import ipywidgets as widgets

from ddlbench.analysis import results
from ddlbench.analysis.labels import marked
from ddlbench.analysis.report import CHART
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.sections import Analysis, live_figures
from ddlbench.analysis.tables import Table, Text, figure
from ddlbench.app.explore import driving
from ddlbench.app.explore.display import html, offer, row
from ddlbench.app.explore.planner import stamp
from ddlbench.app.explore.state import State, report_of, tail
from ddlbench.core import records

FILTERS = ("status", "implementation", "model", "dataset")
MOST_RUNS_SHOWN = 200
MOST_LOGS_SHOWN = 9
#: The sections of the report that have charts, in its order.
_CHART_SECTIONS = (
    "scaling",
    "learning",
    "batches",
    "memory",
    "steps",
    "pipelines",
    "cost",
    "predictions",
    "collectives",
    "grid",
)
_NO_RESULTS = "No run has a result yet."


class Pane(Protocol):
    box: widgets.Widget

    def show(self, state: State) -> None:
        """This is called every few seconds, so it should be quick when there is no news."""

    def clear(self) -> None: ...


class _Section:
    """Texts, tables and charts."""

    def __init__(self, parts_of: Callable[[State], Iterable[Any]]) -> None:
        self._parts_of = parts_of
        self.box = widgets.Output()
        self._shown: tuple[int, bool] | None = None

    def show(self, state: State) -> None:
        if self._shown == (state.version, state.phase.is_active):
            return
        if not self.box.outputs:
            self.box.outputs = (_output(Text("Drawing...")),)
        # Outputs that are the same are not sent again, so what the reader has picked stays.
        self.box.outputs = tuple(map(_output, self._parts_of(state)))
        self._shown = (state.version, state.phase.is_active)

    def clear(self) -> None:
        self._shown = None
        self.box.outputs = ()


def _output(part: Any) -> dict[str, Any]:
    data = {CHART: part.to_dict()} if hasattr(part, "to_dict") else {"text/html": html(part)}
    return {"output_type": "display_data", "data": data, "metadata": {}}


def answer_pane() -> Pane:
    def parts_of(state: State) -> list[Any]:
        if not any(run["status"] in records.FINISHED for run in state.runs):
            return [Text(_NO_RESULTS)]
        caution = [Text("The study is still running, so this may change.")]
        answer = Analysis(state.folder, read_only=True).answer()
        return [*caution, *answer] if state.phase.is_active else answer

    return _Section(parts_of)


def charts_pane() -> Pane:
    def parts_of(state: State) -> list[Any]:
        analysis = Analysis(state.folder, read_only=True)
        if state.phase.is_active:
            # Drawing all of them again and again would take time from runs on this machine.
            return live_figures(analysis.stored_runs) or [Text(_NO_RESULTS)]
        parts = [part for name in _CHART_SECTIONS for part in getattr(analysis, name)()]
        return [part for part in parts if hasattr(part, "to_dict")] or [Text(_NO_RESULTS)]

    return _Section(parts_of)


class ReportPane:
    """The report goes through the kernel, because JupyterLab serves only files below its root."""

    def __init__(self) -> None:
        self.box = widgets.HTML()
        self._shown: object = None

    def show(self, state: State) -> None:
        report = report_of(state.folder)
        if report is None:
            name = driving.short_name(state.folder)
            when = "It is written when the study ends"
            how = f"Resume the study, or run `ddlbench report {name}`"
            self._shown = None
            self.box.value = html(
                f"There is no report yet. {when if state.phase.is_active else how}."
            )
            return
        wanted = (report, stamp(report), state.phase.is_active)
        if wanted != self._shown:
            caption = str(report)
            if state.phase.is_active:
                caption += " (it is written anew when the study ends)"
            self.box.value = html(caption) + _framed(report.read_text("utf-8"))
            self._shown = wanted

    def clear(self) -> None:
        self._shown = None
        self.box.value = ""


def _framed(page: str) -> str:
    """The page's scripts may run, but cannot reach JupyterLab or its kernels."""
    # Without a base, a link to one of its sections would lead to JupyterLab's own address.
    page = page.replace("<title>", '<base href="about:srcdoc"><title>', 1)
    sandbox = "allow-scripts allow-downloads allow-modals"
    return f'<iframe title="report" sandbox="{sandbox}" srcdoc="{escape(page)}"></iframe>'


class RunsPane:
    """A table of the runs, and the logs of one of them."""

    def __init__(self, on_change: Callable[..., None]) -> None:
        style = {"description_width": "initial"}
        self.filters = {
            key: widgets.Dropdown(
                options=[("all", "all")],
                description=key,
                style=style,
                layout=widgets.Layout(width="auto", margin="2px 12px 2px 2px"),
            )
            for key in FILTERS
        }
        self.run = widgets.Dropdown(
            options=[("", "")], description="log of", style=style, layout={"width": "auto"}
        )
        for menu in (self.run, *self.filters.values()):
            menu.observe(on_change, "value")
        self.table = widgets.HTML()
        self.log = widgets.HTML()
        self.box = widgets.VBox([row([*self.filters.values(), self.run]), self.log, self.table])
        self._version: int | None = None
        self._runs: list[StoredRun] = []

    def show(self, state: State) -> None:
        if state.version != self._version:
            self._runs = [_as_known(run, state) for run in results.stored_runs(state.folder)]
            self._version = state.version
        runs = self._filtered(self._runs)
        table = Table([_row(run) for run in runs[:MOST_RUNS_SHOWN]])
        if len(runs) > MOST_RUNS_SHOWN:
            self.table.value = html(f"The first {MOST_RUNS_SHOWN} of {len(runs):,}.", table)
        else:
            self.table.value = html(table) if runs else html()
        for menu in self.filters.values():
            menu.layout.display = None if self._runs else "none"
        self._show_log(runs, state)

    def clear(self) -> None:
        self._version = None
        self.table.value = self.log.value = ""
        for menu in (self.run, *self.filters.values()):
            menu.index = 0

    def _filtered(self, runs: list[StoredRun]) -> list[StoredRun]:
        """Offer these runs' values in the menus, and return the runs that the menus let through."""
        rows = [_row(run) for run in runs]
        for key, menu in self.filters.items():
            names = ["all", *sorted({str(cells[key]) for cells in rows})]
            offer(menu, [(name, name) for name in names])
        return [
            run
            for run, cells in zip(runs, rows, strict=True)
            if all(menu.value in ("all", cells[key]) for key, menu in self.filters.items())
        ]

    def _show_log(self, runs: list[StoredRun], state: State) -> None:
        started = [run for run in runs if run.status != "pending"]
        started.sort(key=lambda run: run.status == "ok")  # Runs with a problem come first.
        options = [(f"{run.task.title} ({run.status})", run.task.id) for run in started]
        driver_log = state.folder / driving.LOG
        driver = [("the study as a whole", driving.LOG)] if driver_log.exists() else []
        offer(self.run, [("", ""), *options[:MOST_RUNS_SHOWN], *driver])
        chosen = next((run for run in started if run.task.id == self.run.value), None)
        if self.run.value == driving.LOG:
            self.log.value = html(Text(tail(driver_log).strip(), "pre"), kind="log")
        else:
            self.log.value = html(*_logs(chosen), kind="log") if chosen else html()


def _as_known(run: StoredRun, state: State) -> StoredRun:
    """Only a driver records how a job has ended, so the folder may not say so yet."""
    known = state.unrecorded.get(run.task.path)
    return replace(run, outcome=run.outcome | known) if known and not run.is_finished else run


def _row(run: StoredRun) -> dict[str, str | int | None]:
    rate = run.outcome.get("samples_per_second")
    accuracy = run.outcome.get("accuracy")
    return {
        "implementation": marked(run.config),
        "workers": run.config.workers,
        "model": run.model,
        "dataset": run.dataset,
        "repeat": run.task.repeat,
        "status": run.status,
        "samples/s": figure(rate) if rate else None,
        "accuracy": None if accuracy is None else f"{accuracy:.1%}",
        "reason": run.reason,
    }


def _logs(run: StoredRun) -> list[Text]:
    """The ends of the logs of a run's last attempt, and of any job log that its reason names."""
    attempt = run.task_folder / "logs" / f"attempt{records.attempts(run.task_folder)}"
    files = sorted(attempt.glob("*.log"))[:MOST_LOGS_SHOWN]
    files += [log for log in run.study_folder.glob("jobs/*.log") if log.name in (run.reason or "")]
    parts = []
    for file in files:
        if text := tail(file):
            parts += [Text(file.name, "h5"), Text(text, "pre")]
    return parts or [Text(run.reason or "Its logs are empty.")]
