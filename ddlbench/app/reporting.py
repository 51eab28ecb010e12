"""Writing a report: where it goes, and what else is saved with it."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ddlbench.analysis import results
from ddlbench.app.kernel import Kernel, shipped_notebook
from ddlbench.core import documents, paths
from ddlbench.core import folder as folders
from ddlbench.core.errors import InputError, Trouble
from ddlbench.core.ownership import Author

_ANALYSIS = "4_analysis"


@dataclass(frozen=True, kw_only=True)
class Report:
    studies: Sequence[Path]
    out: Path
    public: bool = False
    #: A user's copy of the analysis notebook.
    notebook: Path | None = None
    #: A folder for the charts and tables as separate files.
    export: Path | None = None
    #: Whether the one study's results.csv, answer.json and executed notebook are renewed too.
    renews_study: bool = False

    def write(self, kernel: Kernel) -> Path:
        """Returns where the report is. That is beside `out`, if `out` is a user's file."""
        from ddlbench.analysis import report as page  # This loads the page's libraries.

        first, *others = self.studies
        parameters = {"out": str(first), "more_folders": [*map(str, others)], "public": self.public}
        notebook = self.notebook or shipped_notebook(_ANALYSIS)
        save_in = first if self.renews_study and not self.notebook else None
        if self.renews_study:
            results_text = results.to_csv(results.rows(first))
            documents.save_if_possible(documents.results(first), results_text)
        with ThreadPoolExecutor(1) as background:
            # Bundling the scripts takes two seconds, in which the kernel can draw the charts.
            background.submit(page.chart_scripts)
            saving = background.submit(_save_answer, first) if self.renews_study else None
            executed = kernel.execute(notebook, parameters, save_in, is_binding=not self.notebook)
        if saving:
            saving.result()
        written = documents.save_report(self.out, page.render(executed))
        if self.export and (problems := page.export(executed, self.export)):
            raise Trouble(
                f"{written} and the tables in {self.export} are saved, but {len(problems)} charts "
                f"are not saved as SVG or PNG: {problems[0]}. Export them on another machine, or "
                "save them from the report in a browser"
            )
        return written


def _save_answer(study: Path) -> None:
    from ddlbench.analysis import answer_file
    from ddlbench.analysis.sections import Analysis

    answer_file.save(Analysis(study).answers, study)


def checked(
    studies: Sequence[Path],
    out: Path | None,
    public: bool,
    notebook: Path | None,
    export: Path | None,
) -> Report:
    """The report that these arguments ask for. This refuses bad ones, and writes nothing."""
    studies = [paths.storable(study) for study in studies]
    for study in studies:
        folders.plan(study)
    if notebook:
        notebook = paths.storable(notebook)
        _check_notebook(notebook)
    if export:
        export = paths.storable(export)
        if export.exists() and (not export.is_dir() or any(export.iterdir())):
            raise InputError(f"{export} exists and is not an empty folder; name a new one")
    goes_into_study = out is None and len(studies) == 1 and os.access(studies[0], os.W_OK)
    if out:
        out = paths.storable(out)
        _check_out(out)
    else:
        name = "report-public" if public else "report"
        if notebook:
            name += f"-{notebook.stem}"
        out = (studies[0] if goes_into_study else Path.cwd()) / f"{name}.html"
    renews_study = goes_into_study and not public
    if renews_study and not notebook:
        folders.check_notebooks_are_replaceable(studies[0], [_ANALYSIS])
    _check_is_writable(out.parent)
    if export:
        _check_is_writable(export)
    return Report(
        studies=studies,
        out=out,
        public=public,
        notebook=notebook,
        export=export,
        renews_study=renews_study,
    )


def _check_out(out: Path) -> None:
    if os.path.isdir(out):  # noqa: PTH112 (Path.is_dir raises an error for a very long name.)
        raise InputError(f"{out} is a folder; --out names the report's file")
    if documents.author_of_report(out) is Author.USER:
        raise InputError(
            f"--out would overwrite {out}, which is not an unedited ddlbench report; "
            "move it, or choose another name"
        )
    is_in_study = any(folders.is_study(parent) for parent in out.parents)
    if is_in_study and out.suffix in (".json", ".jsonl", ".yaml"):
        raise InputError(f"{out} could be taken for one of the study's records; end it in .html")


def _check_is_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that you can write to; name another place")


def _check_notebook(notebook: Path) -> None:
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        tags = [tag for cell in cells for tag in cell.get("metadata", {}).get("tags", [])]
    except FileNotFoundError:
        raise InputError(f"{notebook} does not exist") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{notebook} is not a Jupyter notebook") from None
    if "parameters" not in tags:
        raise InputError(f"{notebook} has no cell tagged parameters; start from 4_analysis.ipynb")
