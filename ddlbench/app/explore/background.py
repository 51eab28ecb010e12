"""Work that must not hold the kernel up, and how its outcome is shown."""

import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ddlbench.analysis.tables import Text
from ddlbench.core.errors import one_line

STYLE = {"description_width": "8em"}


def html(*parts: Any) -> str:
    """Tables and texts, which escape what they hold."""
    shown = "".join((Text(part) if isinstance(part, str) else part)._repr_html_() for part in parts)
    style = "line-height:1.4;display:inline-block;max-width:100%;overflow:auto;max-height:30em"
    return f'<div class="jp-RenderedHTMLCommon" style="{style}">{shown}</div>'


class Refresher:
    """Calls `work` on a thread when asked, and again every `seconds` for as long as it returns
    True. Requests that come meanwhile become one. An error is shown in `place`."""

    def __init__(
        self, work: Callable[[], bool | None], place: widgets.HTML, seconds: float = 2
    ) -> None:
        self._asked = threading.Event()
        threading.Thread(target=self._serve, args=(work, place, seconds), daemon=True).start()

    def ask(self, *_: Any) -> None:
        self._asked.set()

    def _serve(self, work: Callable[[], bool | None], place: widgets.HTML, seconds: float) -> None:
        again = None
        while True:
            self._asked.wait(seconds if again else None)
            self._asked.clear()
            try:
                again = work()
            except Exception as error:
                again, place.value = None, html(one_line(error))
