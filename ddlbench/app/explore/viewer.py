"""A study folder, live while it runs: its runs, their charts and their logs."""

import math
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ddlbench.analysis import courses, outcomes, results, scaling
from ddlbench.analysis.report import CHART
from ddlbench.analysis.summary import workloads
from ddlbench.analysis.tables import Table, Text, figure
from ddlbench.app.explore.background import STYLE, Refresher, html
from ddlbench.core import folder as folders
from ddlbench.core.records import Record
from ddlbench.launch.queue import Queue

FILTERS = ("status", "implementation", "model", "dataset")
SHOWN_RUNS, LOG_BYTES, SLURM_SECONDS = 200, 8000, 30


class Viewer:
    def __init__(self) -> None:
        wide, wrap = widgets.Layout(width="40em"), widgets.Layout(flex_flow="row wrap")
        self.study = widgets.Combobox(
            description="study folder", placeholder="choose one, or type a path", options=_found(),
            style=STYLE, layout=wide,
        )  # fmt: skip
        self.filters = {
            key: widgets.Dropdown(options=["all"], description=key, style=STYLE) for key in FILTERS
        }
        self.run = widgets.Dropdown(
            options=[("", "")], description="log of", style=STYLE, layout=wide
        )
        self.cancel_button = widgets.Button(description="Cancel", icon="stop", disabled=True)
        self.state, self.table, self.log = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.charts = widgets.Output()
        self._drawn: Any = None
        self._asked_slurm = -math.inf
        self._driver: subprocess.Popen | None = None  # the last that was started from here
        self._driven: Path | None = None
        self._cancelling: Path | None = None

        self.refresher = Refresher(self._refresh, self.state)
        for control in (self.study, self.run, *self.filters.values()):
            control.observe(self.refresher.ask, "value")
        self.cancel_button.on_click(lambda _: threading.Thread(target=self._cancel).start())
        top = widgets.Box([self.study, self.cancel_button], layout=wrap)
        filters = widgets.Box([*self.filters.values()], layout=wrap)
        self.box = widgets.VBox(
            [top, self.state, filters, self.table, self.run, self.log, self.charts]
        )

    def follow(self, folder: Path, driver: subprocess.Popen) -> None:
        self._driven, self._driver = folder, driver
        self.study.options, self.study.value = _found(), str(folder)
        self.refresher.ask()

    def _cancel(self) -> None:
        """A driver that is still preparing would submit afterwards, so it is stopped too."""
        folder = self._cancelling = Path(self.study.value).expanduser().resolve()
        try:
            if folder == self._driven and self._driver:
                self._driver.terminate()
                self._driver.wait()
            Queue(folder).cancel("cancelled in JupyterLab")
        finally:
            self._cancelling = None
            self.refresher.ask()

    def _refresh(self) -> bool:
        """True while there is more to come."""
        if not self.study.value.strip():
            return False
        folder = Path(self.study.value).expanduser().resolve()
        is_ours = (
            folder == self._driven and self._driver is not None and self._driver.poll() is None
        )
        queue, is_driven = Queue(folder), is_ours or folders.is_driven(folder)
        if not is_driven and time.monotonic() - self._asked_slurm > SLURM_SECONDS:
            self._asked_slurm = time.monotonic()
            queue.refresh()
        runs = results.launches(folder)
        is_live = is_driven or bool(queue.jobs)
        self.cancel_button.disabled = not is_live or self._cancelling == folder
        said = (
            _tail(folder / "driver.log").strip().splitlines()[-1:] if folder == self._driven else []
        )
        self.state.value = html(Text(outcomes.tally(runs), "h4"), *said)
        for key, menu in self.filters.items():
            _offer(menu, ["all", *sorted({run[key] for run in runs})])
        chosen = [
            r for r in runs if all(m.value in ("all", r[key]) for key, m in self.filters.items())
        ]
        more = [f"The first {SHOWN_RUNS} of {len(chosen):,}."] * (len(chosen) > SHOWN_RUNS)
        self.table.value = html(*more, Table([*map(_row, chosen[:SHOWN_RUNS])]))
        self._show_log(folder, chosen)
        self._draw(chosen)
        return is_live

    def _show_log(self, folder: Path, runs: list[Record]) -> None:
        begun = sorted(
            (r for r in runs if r["status"] != "pending"), key=lambda r: r["status"] == "ok"
        )
        _offer(
            self.run,
            [
                ("", ""),
                *((f"{r['run_id']} ({r['status']})", r["run_id"]) for r in begun[:SHOWN_RUNS]),
            ],
        )
        parts = []
        for run in (run for run in begun if run["run_id"] == self.run.value):
            attempts = sorted(
                run["folder"].glob("logs/attempt*"), key=lambda path: (len(path.name), path)
            )
            files = sorted(attempts[-1].glob("*.log"))[:9] if attempts else []
            files += [log for log in folder.glob("jobs/*.log") if log.name in (run["reason"] or "")]
            texts = {file.name: text for file in files if (text := _tail(file))}
            parts += [
                part
                for name, text in texts.items()
                for part in (Text(name, "h5"), Text(text, "pre"))
            ]
            parts = parts or [Text(run["reason"] or "Its logs are empty.")]
        self.log.value = html(*parts)

    def _draw(self, chosen: list[Record]) -> None:
        """Only on news: drawing again would undo what the reader had picked on the charts."""
        curves = [run["folder"] / "metrics.jsonl" for run in chosen]
        news = [
            (r["status"], c, c.exists() and c.stat().st_size)
            for r, c in zip(chosen, curves, strict=True)
        ]
        if news != self._drawn:
            self._drawn, found = news, workloads(chosen)
            figures = [*list(courses.learning(found))[:1], *scaling.throughput(found)]
            self.charts.outputs = tuple(
                {"output_type": "display_data", "data": {CHART: f.to_dict()}, "metadata": {}}
                for f in figures
            )


def _found() -> list[str]:
    """The latest first. A notebook's working folder is its own, so its parent is searched too."""
    patterns = ("*/plan.json", "results/*/plan.json")
    plans = {
        p
        for top in (Path.cwd(), Path.cwd().parent)
        for pattern in patterns
        for p in top.glob(pattern)
    }
    return [str(plan.parent) for plan in sorted(plans, key=lambda plan: -plan.stat().st_mtime)]


def _offer(menu: widgets.Dropdown, options: list[Any]) -> None:
    """New options, with the choice kept if it is among them."""
    if list(menu.options) != options:
        values, chosen = [o if isinstance(o, str) else o[1] for o in options], menu.value
        menu.options = options
        menu.value = chosen if chosen in values else values[0]


def _row(run: Record) -> Record:
    row = {
        key: run[key]
        for key in ("implementation", "workers", "model", "dataset", "repeat", "status")
    }
    row["samples/s"] = run["samples_per_second"] and figure(run["samples_per_second"])
    row["accuracy"] = None if run["accuracy"] is None else f"{run['accuracy']:.1%}"
    return row | {"reason": run["reason"]}


def _tail(file: Path) -> str:
    if not file.exists():
        return ""
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - LOG_BYTES, 0))
        return stream.read().decode(errors="replace")
