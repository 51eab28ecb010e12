"""The JupyterLab front end: design a study, start it, watch it, and open earlier ones."""

import subprocess
from pathlib import Path

import ipywidgets as widgets

from ddlbench.app.explore.designer import Designer
from ddlbench.app.explore.viewer import Viewer


def explore() -> widgets.Tab:
    """Study files are saved in the working folder, and studies under its results/."""
    viewer = Viewer()

    def started(folder: Path, driver: subprocess.Popen) -> None:
        viewer.follow(folder, driver)
        tabs.selected_index = 1

    tabs = widgets.Tab([Designer(started).box, viewer.box], titles=["Design", "Watch"])
    return tabs
