"""The Watch tab: what a study is doing and what it has found, kept current whoever runs it."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets

from ddlbench.analysis import outcomes
from ddlbench.analysis.results import UNFINISHED
from ddlbench.analysis.tables import Text
from ddlbench.app import cancelling
from ddlbench.app.explore import driving, panes
from ddlbench.app.explore.background import Refresher
from ddlbench.app.explore.display import button, html, problem, row
from ddlbench.app.explore.state import Observer, Phase, State
from ddlbench.core import paths, records

_ANSWER, _RUNS = 0, 2
#: The folders around the notebook are searched for studies this often.
_SEARCH_SECONDS = 10


class Viewer:
    def __init__(self, on_edit: Callable[[Path], None]) -> None:
        #: The folder that is being watched.
        self._observer: Observer | None = None
        self._state: State | None = None
        self._drawn_folder: Path | None = None
        self._nearby: list[Path] = []
        self._searched_at = -math.inf
        self._being_cancelled: set[Path] = set()
        #: The kernel's thread and the refresher's both change which folder is shown.
        self._choice_lock = threading.RLock()
        self._is_menu_changing = False
        # Drawing can take seconds, in which the state should not stand still.
        self._state_refresher = Refresher(self._show_state, self._show_state_error, seconds=1)
        self._pane_refresher = Refresher(self._show_pane, self._show_pane_error, seconds=2)

        self.message = widgets.HTML()
        self.study = widgets.Dropdown(
            description="study",
            style={"description_width": "3em"},
            layout=widgets.Layout(flex="1", width="16em"),
        )
        self.path = widgets.Text(
            placeholder="or type its path, then Enter",
            continuous_update=False,
            layout=widgets.Layout(flex="1", width="12em"),
        )
        self.study.observe(self._on_choice, "value")
        self.path.observe(self._on_path, "value")
        self.cancel_button = button("Cancel", "stop", self.cancel, self.message)
        self.resume_button = button("Resume", "play", self.resume, self.message)
        self.edit_button = button(
            "Open in Design", "edit", lambda: on_edit(self._folder()), self.message
        )
        self.state = widgets.HTML()
        self.progress = widgets.IntProgress(layout=widgets.Layout(width="99%"))
        self.panes: dict[str, panes.Pane] = {
            "Answer": panes.answer_pane(),
            "Charts": panes.charts_pane(),
            "Runs and logs": panes.RunsPane(self._pane_refresher.ask),
            "Report": panes.ReportPane(),
        }
        self.pane_error = widgets.HTML()
        self.tabs = widgets.Tab([pane.box for pane in self.panes.values()], titles=list(self.panes))
        self.tabs.observe(self._pane_refresher.ask, "selected_index")
        # The second half of a double click on Start must not land on Cancel.
        top = row([self.cancel_button, self.resume_button, self.edit_button, self.study, self.path])
        self.box = widgets.VBox(
            [top, self.message, self.state, self.progress, self.pane_error, self.tabs]
        )
        self._show_no_study(html())

    def set_shown(self, is_shown: bool) -> None:
        self._state_refresher.set_active(is_shown)
        self._pane_refresher.set_active(is_shown)

    def close(self) -> None:
        self._state_refresher.close()
        self._pane_refresher.close()

    def watch(self, folder: Path) -> None:
        with self._choice_lock:
            if self._observer is None or self._observer.folder != folder:
                self._observer = Observer(folder)
                self.message.value = ""
                self._show_no_study(html("Reading..."))
            self._offer_studies()
        self._state_refresher.ask()

    def resume(self) -> None:
        driving.resume(self._folder())
        self._state_refresher.ask()

    def cancel(self) -> None:
        """This takes as long as the jobs take to end, so it is done on a thread."""
        folder = self._folder()

        def work() -> None:
            try:
                cancelling.cancel(folder, "cancelled in JupyterLab")
            except Exception as error:
                self.message.value = problem(error)
            finally:
                self._being_cancelled.discard(folder)
                self._state_refresher.ask()

        if folder not in self._being_cancelled:
            self._being_cancelled.add(folder)
            self._state_refresher.ask()
            threading.Thread(target=work).start()

    def _folder(self) -> Path:
        assert self._observer  # Until there is one, the buttons are disabled.
        return self._observer.folder

    def _on_choice(self, change: dict[str, str]) -> None:
        with self._choice_lock:
            if not self._is_menu_changing and change["new"]:
                self.watch(Path(change["new"]))

    def _on_path(self, *_: object) -> None:
        if typed := self.path.value.strip():
            self.path.value = ""
            try:
                self.watch(paths.absolute(typed))
            except (ValueError, OSError) as error:
                self.message.value = problem(error)

    def _offer_studies(self) -> None:
        """If none has been chosen, the latest is watched."""
        if time.monotonic() - self._searched_at > _SEARCH_SECONDS:
            self._nearby = driving.nearby_studies()
            self._searched_at = time.monotonic()
        nearby = self._nearby
        with self._choice_lock:
            if self._observer is None:
                if not nearby:
                    return
                self._observer = Observer(nearby[0])
            chosen = self._observer.folder
            options = sorted({(driving.short_name(it), str(it)) for it in (chosen, *nearby)})
            # A menu that is given options chooses the first, which is not the user's choice.
            self._is_menu_changing = True
            try:
                if list(self.study.options) != options:
                    self.study.options = options
                self.study.value = str(chosen)
            finally:
                self._is_menu_changing = False

    def _show_state(self) -> None:
        self._offer_studies()
        observer = self._observer
        if observer is None:
            hint = "There is no study here yet. Start one under Design, or type a folder's path."
            self._show_no_study(html(hint))
            return
        # This is noted first, because the folder may change while it is being read.
        is_cancelling = observer.folder in self._being_cancelled
        state = observer.state()
        with self._choice_lock:
            if observer is self._observer:
                self._show(state, is_cancelling)

    def _show(self, state: State, is_cancelling: bool) -> None:
        before, self._state = self._state, state
        heading = "Cancelling" if is_cancelling else state.phase.value
        if state.runs:
            heading += f". {outcomes.tally(state.runs)}"
        error = html(Text(state.error, "pre"), kind="problem") if state.error else ""
        details = [] if is_cancelling else state.details
        self.state.value = html(Text(heading, "h4"), *details) + error
        ended = sum(run["status"] not in UNFINISHED for run in state.runs)
        self.progress.max = max(len(state.runs), 1)
        self.progress.value = ended
        self.progress.layout.display = None if state.phase.is_active and state.runs else "none"
        self.tabs.layout.display = None
        self.cancel_button.disabled = is_cancelling or not state.phase.is_active
        self.resume_button.disabled = is_cancelling or not state.can_resume
        self.edit_button.disabled = False
        self._choose_pane(before, state)
        if before is None or before.phase != state.phase:
            self._pane_refresher.ask()

    def _choose_pane(self, before: State | None, state: State) -> None:
        """The runs are shown until there is an answer. Any other pane was the user's choice."""
        has_results = any(run["status"] in records.FINISHED for run in state.runs)
        has_answer = state.phase is Phase.FINISHED and has_results
        if before is None:
            self.tabs.selected_index = _ANSWER if has_answer else _RUNS
        elif has_answer and before.phase.is_active and self.tabs.selected_index == _RUNS:
            self.tabs.selected_index = _ANSWER

    def _show_state_error(self, error: Exception) -> None:
        self._show_no_study(problem(error))
        # A study whose records cannot be read may still have jobs to stop.
        if self._observer:
            self.cancel_button.disabled = not driving.may_be_running(self._observer.folder)

    def _show_no_study(self, text: str) -> None:
        self._state = None
        self.state.value = text
        self.pane_error.value = ""
        self.progress.layout.display = self.tabs.layout.display = "none"
        for control in (self.cancel_button, self.resume_button, self.edit_button):
            control.disabled = True

    def _show_pane(self) -> None:
        state = self._state
        folder = state.folder if state else None
        if folder != self._drawn_folder:
            self._drawn_folder = folder
            for pane in self.panes.values():
                pane.clear()
        if state:
            list(self.panes.values())[self.tabs.selected_index].show(state)
            self.pane_error.value = ""

    def _show_pane_error(self, error: Exception) -> None:
        self.pane_error.value = problem(error)
