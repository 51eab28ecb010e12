"""The JupyterLab front end: design a study, start it, watch it, and open earlier ones."""

import subprocess
from pathlib import Path

import ipywidgets as widgets

from ddlbench.app.explore.designer import Designer
from ddlbench.app.explore.viewer import Viewer


def explore() -> widgets.Tab:
    """The front end. It saves study files in the working folder, and runs them in results/."""
    viewer = Viewer()

    def on_start(folder: Path, driver: subprocess.Popen) -> None:
        viewer.follow(folder, driver)
        tabs.selected_index = 1

    tabs = widgets.Tab([Designer(on_start).box, viewer.box], titles=["Design", "Watch"])
    return tabs
