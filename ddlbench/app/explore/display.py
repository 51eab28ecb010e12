"""How the front end looks, and the small widgets that both of its tabs use."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import ipywidgets as widgets

from ddlbench.analysis.tables import Table, Text
from ddlbench.core.errors import Trouble, one_line

#: The style of a control with a label on its left.
LABELLED = {"description_width": "6.5em"}


def style_sheet() -> widgets.HTML:
    rules = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return widgets.HTML(f"<style>{rules}</style>", layout=widgets.Layout(display="none"))


def html(*parts: str | Text | Table, kind: str = "plain") -> str:
    """These parts as HTML. Whatever they hold is escaped. `kind` may be `problem` or `notice`."""
    if not parts:
        return ""
    content = "".join((Text(it) if isinstance(it, str) else it)._repr_html_() for it in parts)
    return f'<div class="jp-RenderedHTMLCommon ddlbench-text ddlbench-{kind}">{content}</div>'


def problem(error: Exception) -> str:
    return html(str(error) if isinstance(error, Trouble) else one_line(error), kind="problem")


def row(controls: Iterable[widgets.Widget]) -> widgets.Box:
    return widgets.Box(list(controls), layout=widgets.Layout(flex_flow="row wrap"))


def button(
    label: str, icon: str, action: Callable[[], None], message: widgets.HTML, **traits: object
) -> widgets.Button:
    """An error of `action` is shown in `message`. JupyterLab would hide it in its log."""

    def on_click(_: object) -> None:
        message.value = ""
        try:
            action()
        except Exception as error:
            message.value = problem(error)

    layout = widgets.Layout(width="auto", flex="none")
    made = widgets.Button(description=label, icon=icon, layout=layout, **traits)
    made.on_click(on_click)
    return made


def offer(menu: widgets.Dropdown, options: list[tuple[str, str]]) -> None:
    """Give a menu these labels and values. Its choice is kept if it is among them."""
    if list(menu.options) != options:
        chosen = menu.value
        values = [value for _, value in options]
        menu.options = options
        menu.value = chosen if chosen in values else values[0]


class Question:
    """A question with a button for each answer. Only the first click counts."""

    def __init__(self, message: widgets.HTML) -> None:
        self._message = message
        self.box = widgets.VBox()

    def ask(self, text: Iterable[str], answers: Mapping[str, Callable[[], None]]) -> None:
        shown = widgets.HTML(html(*text, kind="notice"))

        def answer_button(label: str, action: Callable[[], None]) -> widgets.Button:
            def answer() -> None:
                if shown in self.box.children:
                    self.withdraw()
                    action()

            return button(label, "", answer, self._message)

        choices = {**answers, "Go back": lambda: None}
        self.box.children = [shown, row(answer_button(*choice) for choice in choices.items())]

    def withdraw(self) -> None:
        self.box.children = []
