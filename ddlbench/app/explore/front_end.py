"""The two tabs, and the ways from one to the other."""

from pathlib import Path

import ipywidgets as widgets

from ddlbench.app.explore import driving
from ddlbench.app.explore.designer import Designer
from ddlbench.app.explore.display import style_sheet
from ddlbench.app.explore.viewer import Viewer

_DESIGN, _WATCH = range(2)


class FrontEnd(widgets.VBox):
    def __init__(self) -> None:
        self.designer = Designer(on_start=self._watch)
        self.viewer = Viewer(on_edit=self._edit)
        self.tabs = widgets.Tab([self.designer.box, self.viewer.box], titles=["Design", "Watch"])
        super().__init__([style_sheet(), self.tabs])
        self.add_class("ddlbench")
        # Whoever comes back to a study that is running wants to see how far it is.
        if running := next(filter(driving.may_be_running, driving.nearby_studies()), None):
            self._watch(running)
        self.tabs.observe(self._show_tab, "selected_index")
        self._show_tab()

    def close(self) -> None:
        """Also end the threads. A study that is running goes on."""
        self.designer.close()
        self.viewer.close()
        super().close()

    def _show_tab(self, *_: object) -> None:
        """The hidden tab does nothing, so that it takes no time from runs on this machine."""
        self.designer.set_shown(self.tabs.selected_index == _DESIGN)
        self.viewer.set_shown(self.tabs.selected_index == _WATCH)

    def _watch(self, folder: Path) -> None:
        self.viewer.watch(folder)
        self.tabs.selected_index = _WATCH

    def _edit(self, folder: Path) -> None:
        self.designer.open(str(folder))
        self.tabs.selected_index = _DESIGN
