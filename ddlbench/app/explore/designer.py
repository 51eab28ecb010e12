"""A form for a study, with its plan beside it."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ddlbench.analysis.tables import Text
from ddlbench.app import overview
from ddlbench.app.explore.background import STYLE, Refresher, html
from ddlbench.core import folder as folders
from ddlbench.core import records, spelling
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.resources import shipped_yaml
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study import files
from ddlbench.study.parameters import Study
from ddlbench.workloads import catalog


def _ticks(names: Any, ticked: tuple[str, ...]) -> dict[str, widgets.Checkbox]:
    layout = widgets.Layout(width="10.5em")
    return {
        n: widgets.Checkbox(n in ticked, description=n, indent=False, layout=layout) for n in names
    }


def _text(
    label: str, value: str = "", hint: str = "", kind: Any = widgets.Text, **more: Any
) -> Any:
    return kind(value=value, description=label, placeholder=hint, style=STYLE, **more)


class Designer:
    def __init__(self, started: Callable[[Path, subprocess.Popen], None]) -> None:
        self.started, self.saved = started, set[Path]()
        self.ticks = {
            "implementations": _ticks(IMPLEMENTATIONS, ("pytorch", "ddp")),
            "models": _ticks(catalog.MODELS + catalog.LANGUAGE_MODELS, ("lenet",)),
            "datasets": _ticks(catalog.DATASETS, ("mnist-5k",)),
        }
        self.own = {
            "models": _text("other models", hint="alexnet, net.py:factory"),
            "datasets": _text("other data", hint="a folder, an archive, an .npz file"),
        }
        sites = ["local", "slurm", *shipped_yaml("slurm/sites")]
        self.fields = {
            "site": _text(
                "site",
                hint="local; or slurm, a profile, a file",
                kind=widgets.Combobox,
                options=sites,
            ),
            "workers": _text("workers", "1, 2"),
            "batch_size": _text("batch size", hint="the dataset's"),
            "repeats": _text("repeats", "3"),
            "epochs": _text("epochs", "2", "blank for a speed run"),
            "steps": _text("or timed steps", hint="instead of epochs"),
            "synthetic": widgets.Checkbox(description="noise instead of the data", style=STYLE),
        }
        self.more = _text("other keys", hint="lr: 0.01", kind=widgets.Textarea, rows=3)
        self.name = _text("name", "my-study")
        self.plan, self.message = widgets.HTML(), widgets.HTML()
        self.save_button = widgets.Button(description="Save study file", icon="save")
        self.start_button = widgets.Button(description="Start", icon="play", button_style="primary")
        self.save_button.on_click(lambda _: self._say(self.save))
        self.start_button.on_click(lambda _: self._say(self.start))

        refresher = Refresher(self._show_plan, self.plan)
        wrap = widgets.Layout(flex_flow="row wrap")
        ticks = [tick for group in self.ticks.values() for tick in group.values()]
        for control in [*ticks, *self.own.values(), *self.fields.values(), self.more]:
            control.observe(refresher.ask, "value")
        refresher.ask()
        rows = []
        for key, group in self.ticks.items():
            rows += [
                widgets.HTML(f"<b>{key.capitalize()}</b>"),
                widgets.Box([*group.values()], layout=wrap),
            ]
        rows.append(
            widgets.Box([*self.own.values(), *self.fields.values(), self.more], layout=wrap)
        )
        rows.append(widgets.Box([self.name, self.save_button, self.start_button], layout=wrap))
        self.box = widgets.VBox([*rows, self.message, self.plan])

    def study(self) -> Study:
        values: dict[str, Any] = {key: field.value or None for key, field in self.fields.items()}
        for key, group in self.ticks.items():
            own = self.own[key].value.strip() if key in self.own else ""
            values[key] = [name for name, tick in group.items() if tick.value]
            values[key] += spelling.items(own) if own else []
        with files.naming("other keys"):
            more = files.parse(self.more.value) or {}
            if not isinstance(more, dict):
                raise InputError("must be lines of `key: value`")
        return Study(**values | Study.by_key(more))

    def save(self) -> str:
        if not re.fullmatch(r"\w[\w .-]{0,80}", name := self.name.value.strip()):
            raise InputError("the name may have letters, digits, spaces, dots and hyphens")
        file, text = Path(f"{name}.yaml").resolve(), self.study().to_yaml()
        if file not in self.saved and file.exists() and file.read_text(encoding="utf-8") != text:
            raise InputError(f"{file} holds another study; choose another name")
        records.write_text(file, text)
        self.saved.add(file)
        return f"Saved {file}."

    def start(self) -> str:
        saved, name = self.save(), self.name.value.strip()
        folder = folders.claim(Path("results", name))
        if folders.is_driven(folder):
            raise InputError(f"{folder} is running already")
        command = [
            sys.executable,
            "-P",
            "-m",
            "ddlbench",
            "run",
            f"{name}.yaml",
            "--out",
            str(folder),
        ]
        with (folder / "driver.log").open("w") as log:
            driver = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self.started(folder, driver)
        return f"{saved} Started in {folder}."

    def _say(self, action: Callable[[], str]) -> None:
        try:
            self.message.value = html(action())
        except (InputError, OSError) as error:
            self.message.value = html(one_line(error))

    def _show_plan(self) -> None:
        study = self.study()
        self.plan.value = html("Planning...")
        from ddlbench.app.workflow import plan_study
        from ddlbench.launch.execution import jobs_of

        plan = plan_study(study)
        jobs = jobs_of(plan, plan.to_do(None))
        heading = Text(f"The plan: {len(plan.runs):,} runs in {len(jobs):,} jobs", "h4")
        cost = [] if plan.site.is_local else overview.jobs(jobs)[-1:]
        self.plan.value = html(heading, *cost, *overview.runs(plan))
