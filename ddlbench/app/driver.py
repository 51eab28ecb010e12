"""Running the notebooks with papermill."""

import contextlib
import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench.analysis import report as reports
from ddlbench.analysis import results
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.errors import InputError, Trouble
from ddlbench.core.resources import SHIPPED
from ddlbench.launch.queue import Queue
from ddlbench.study.parameters import Study

if TYPE_CHECKING:
    import pandas as pd


def run(study: Study | str | Path, out: str | Path, /, **changes: Any) -> "pd.DataFrame":
    """Run a study's four notebooks, leave its report in `out`, and give its results.

    `study` is a `Study`, a study file or the name of a shipped study. Only what is missing or
    failed is run. With `detach=True` it returns once the jobs are submitted.
    """
    return results.load_results(run_notebooks(study, out, **changes))


def run_notebooks(
    study: Study | str | Path, out: str | Path, /, detach: bool = False, **changes: Any
) -> Path:
    from ddlbench.study.expansion import combinations

    if isinstance(study, Study):
        study = Study(**study.given() | Study.by_key(changes))
    else:
        study = Study.load(study, **changes)
    combinations(study)  # too large a study is refused before anything is started
    additions = folders.additions(out)
    folder = folders.claim(out)
    # Naming the implementations makes these parameters a whole study; see notebook.study_of.
    parameters = {"implementations": study.implementations, **study.given(), "out": str(folder)}
    with folders.lock(folder, "run"), _kernel() as kernel:
        try:
            kernel.execute("1_prepare", parameters, folder / "notebooks")
        except InputError:
            additions.remove()
            raise
        kernel.execute("2_models", parameters, folder / "notebooks")
        try:
            kernel.execute("3_benchmark", parameters | {"detach": detach}, folder / "notebooks")
        except KeyboardInterrupt:
            Queue(folder).interrupt()
            raise
        if not Queue(folder).is_detached:
            _report(kernel, [folder], folder / "notebooks", folder / "report.html")
    return folder


def report(
    studies: list[Path],
    out: Path | None = None,
    public: bool = False,
    notebook: Path | None = None,
    export: Path | None = None,
) -> Path:
    """Rebuild the report from records. A study's own report also renews its analysis notebook."""
    studies = [study.expanduser().resolve() for study in studies]
    for study in studies:  # what is wrong with a folder is said before a kernel is started
        folders.plan(study)
    suffix = ("-public" if public else "") + (f"-{notebook.stem}" if notebook else "")
    name = f"report{suffix}.html"
    is_own = out is None and len(studies) == 1 and name == "report.html"
    out = out or (studies[0] if len(studies) == 1 else Path()) / name
    if out.is_dir():
        raise InputError(f"{out} is a folder; --out names the report's file")
    if export and export.exists() and not (export.is_dir() and not any(export.iterdir())):
        raise InputError(f"{export} exists and is not an empty folder; name a new one")
    if notebook:
        _check_notebook(notebook, out)
    with _kernel() as kernel:
        into = studies[0] / "notebooks" if is_own else kernel.scratch
        executed = _report(kernel, studies, into, out, public, notebook)
        if export:
            reports.export(executed, export)
    return out


def _check_notebook(notebook: Path, out: Path) -> None:
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
    except FileNotFoundError:
        raise InputError(f"{notebook} does not exist") from None
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{notebook} is not a Jupyter notebook") from None
    if not any("parameters" in cell.get("metadata", {}).get("tags", []) for cell in cells):
        raise InputError(f"{notebook} has no cell tagged parameters; start from 4_analysis.ipynb")
    if out.resolve() == notebook.resolve():
        raise InputError(f"--out would overwrite {notebook}")


def _report(
    kernel: "_Kernel", studies: list[Path], into: Path, out: Path, public: bool = False,
    notebook: Path | None = None,
) -> Path:  # fmt: skip
    first, *more = map(str, studies)
    parameters = {"out": first, "more_folders": more, "public": public}
    executed = kernel.execute("4_analysis", parameters, into, notebook)
    records.write_text(out, reports.render(executed))
    return executed


class _Kernel:
    """One kernel for all the notebooks, so that torch is imported once."""

    def __init__(self, scratch: Path) -> None:
        from jupyter_client.kernelspec import KernelSpec
        from jupyter_client.manager import AsyncKernelManager

        class ThisPython(AsyncKernelManager):
            """The kernel called python3 may well belong to another environment."""

            kernel_spec = KernelSpec(
                argv=[sys.executable, "-P", "-m", "ipykernel_launcher", "-f", "{connection_file}"],
                language="python",
            )

        self.scratch = scratch
        # Sockets in a private folder, so nothing listens on the network.
        self.manager = ThisPython(transport="ipc", ip=str(scratch / "kernel"))
        # On the main thread, papermill would take Ctrl-C for itself and leave the jobs running.
        self.thread = ThreadPoolExecutor(1)

    def execute(
        self, name: str, parameters: dict[str, Any], into: Path, source: Path | None = None
    ) -> Path:
        """`source` is a user's own copy of the notebook."""
        import papermill

        draft, target = self.scratch / f"{name}.draft.ipynb", into / f"{name}.ipynb"
        path = str(source or SHIPPED / "notebooks" / target.name)
        try:
            self.thread.submit(
                papermill.execute_notebook,
                path.replace("{", "{{").replace("}", "}}"),  # papermill takes it for a template
                str(draft),
                parameters,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                stdout_file=sys.stdout,
                request_save_on_cell_execute=False,
                km=self.manager,
            ).result()
        except papermill.PapermillExecutionError as error:
            if error.ename == "InputError":
                raise InputError(error.evalue) from None
            if error.ename in ("Trouble", "Busy"):
                raise Trouble(error.evalue) from None
            records.write_text(target, draft.read_text(encoding="utf-8"))
            where = (
                f"In cell {error.exec_count} of {source or name}"
                if into == self.scratch
                else f"See {target}"
            )
            raise Trouble(f"{error.ename}: {error.evalue}\n{where}") from None
        except KeyboardInterrupt:
            self.stop()
            raise
        records.write_text(target, draft.read_text(encoding="utf-8"))
        return target

    def stop(self) -> None:
        process = getattr(self.manager.provisioner, "process", None)
        if process and process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def _kernel() -> Iterator[_Kernel]:
    with tempfile.TemporaryDirectory(prefix="ddlbench-") as scratch:
        kernel = _Kernel(Path(scratch))
        log = logging.getLogger("papermill")
        level = log.level
        log.setLevel(logging.CRITICAL)
        try:
            yield kernel
        finally:
            kernel.stop()
            kernel.thread.shutdown()
            log.setLevel(level)
