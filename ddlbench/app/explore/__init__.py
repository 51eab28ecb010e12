"""The JupyterLab front end: design a study, start it, watch it, and open earlier ones.

`designer` and `viewer` are its two tabs. `driving`, `planner` and `state` do their work, and know
nothing of widgets. All that is known of a study is in its folder, so a view can be opened anew.
"""

import ipywidgets as widgets

from ddlbench.app.explore.front_end import FrontEnd


def explore() -> widgets.Widget:
    """The front end. Relative paths start from the working folder."""
    return FrontEnd()
