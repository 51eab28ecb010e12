"""An executed notebook as one HTML file: no code, and nothing fetched from the network."""

import json
import re
from pathlib import Path
from typing import Any

import jinja2
import mistune
import vl_convert

from ddlbench import __version__

#: JupyterLab draws this type by itself. The charts use nothing that Vega-Lite 5 lacks.
CHART = "application/vnd.vegalite.v5+json"


def render(notebook: Path) -> str:
    blocks: list[dict[str, Any]] = []
    for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
        if "not-in-report" in cell["metadata"].get("tags", []):
            continue
        if cell["cell_type"] == "markdown":
            blocks.append({"html": mistune.html("".join(cell["source"]))})
        for data in (output.get("data", {}) for output in cell.get("outputs", [])):
            if CHART in data:
                blocks.append({"chart": data[CHART]})
            elif "text/html" in data:
                blocks.append({"html": "".join(data["text/html"])})
    scripts = vl_convert.javascript_bundle(None) if any("chart" in b for b in blocks) else ""
    page = jinja2.Environment(autoescape=True).from_string(
        Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    )
    scripts = re.sub("</(script)", r"<\\/\1", scripts, flags=re.IGNORECASE)
    return page.render(blocks=blocks, scripts=scripts, version=__version__)
