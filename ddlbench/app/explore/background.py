"""Work that must not hold up the kernel, and how its outcome is shown."""

import threading
from collections.abc import Callable

import ipywidgets as widgets

from ddlbench.analysis.tables import Table, Text
from ddlbench.core.errors import one_line

STYLE = {"description_width": "8em"}
_BOX_STYLE = "line-height:1.4;display:inline-block;max-width:100%;overflow:auto;max-height:30em"
_REFRESH_SECONDS = 2


def html(*parts: str | Text | Table) -> str:
    """These parts as HTML. Whatever they hold is escaped."""
    content = "".join((Text(it) if isinstance(it, str) else it)._repr_html_() for it in parts)
    return f'<div class="jp-RenderedHTMLCommon" style="{_BOX_STYLE}">{content}</div>'


class Refresher:
    """Calls `work` on a thread when asked, and again every few seconds while it returns True.

    Requests that arrive during a call become one request. An error is shown in `error_place`.
    """

    def __init__(self, work: Callable[[], bool | None], error_place: widgets.HTML) -> None:
        self._work = work
        self._error_place = error_place
        self._is_asked = threading.Event()
        threading.Thread(target=self._serve, daemon=True).start()

    def ask(self, *_: object) -> None:
        self._is_asked.set()

    def _serve(self) -> None:
        is_repeating: bool | None = False
        while True:
            self._is_asked.wait(_REFRESH_SECONDS if is_repeating else None)
            self._is_asked.clear()
            try:
                is_repeating = self._work()
            except Exception as error:
                is_repeating = False
                self._error_place.value = html(one_line(error))
