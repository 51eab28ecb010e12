"""Users keep edited copies of the notebooks, so notebooks/ holds those of 0.1.0, byte for byte.

No test runs report.ipynb, the reference study's notebook, because it imports internal modules.
"""

import json

import altair as alt
import ipywidgets
import papermill
import pytest
import yaml
from helpers import ddlbench
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from released_files import HERE, measurements, unpack_finished

from ddlbench import InputError, Study, notebook

NOTEBOOKS = HERE / "notebooks"
# What the finished study has to show in each section.
CHARTS = [
    *("scaling", "learning", "memory", "steps", "pipelines", "cost", "predictions"),
    *("collectives", "grid"),
]
TEXTS = ["findings", "advice", "figures", "problems", "verification", "methods"]
EMPTY = ["batches", "nodes"]


@pytest.fixture
def finished(tmp_path):
    return unpack_finished(tmp_path)


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    folder = unpack_finished(tmp_path_factory.mktemp("analysis"))
    with alt.renderers.enable(alt.renderers.active):  # The call changes the renderer.
        yield notebook.analysis_of({"out": str(folder), "more_folders": [], "public": False})


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.slow
def test_the_released_notebooks_run_under_bare_papermill(finished, tmp_path, monkeypatch):
    """They share a kernel, because importing torch for each would double the time."""
    monkeypatch.chdir(tmp_path)
    before = measurements(finished)
    parameters = yaml.safe_load((finished / "study.yaml").read_text()) | {"out": str(finished)}
    kernel = AsyncKernelManager(kernel_name="python3", transport="ipc", ip="kernel")
    try:
        for name in ("1_prepare", "2_models", "3_benchmark", "4_analysis"):
            executed = tmp_path / f"{name}.ipynb"
            papermill.execute_notebook(
                NOTEBOOKS / executed.name,
                executed,
                parameters,
                progress_bar=False,
                request_save_on_cell_execute=False,
                km=kernel,
            )
            assert code_cells(executed)[-1]["outputs"]
    finally:
        if kernel.has_kernel:
            run_sync(kernel.shutdown_kernel)(now=True)
    assert measurements(finished) == before
    assert (finished / "results.csv").exists()


@pytest.mark.slow
def test_report_takes_an_edited_copy_of_the_released_analysis(finished, tmp_path):
    edited = json.loads((NOTEBOOKS / "4_analysis.ipynb").read_text(encoding="utf-8"))
    note = {"cell_type": "markdown", "id": "note", "metadata": {}, "source": "My own conclusion"}
    edited["cells"].append(note)
    (tmp_path / "mine.ipynb").write_text(json.dumps(edited))
    options = ["--notebook", "mine.ipynb", "--out", "mine.html", "--public"]
    done = ddlbench("report", finished, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "mine.html").read_text(encoding="utf-8")
    assert "My own conclusion" in page and "7,653" in page  # This is the mean rate of ddp.
    assert "node1" not in page and str(tmp_path) not in page


@pytest.mark.parametrize("name", CHARTS)
def test_a_section_gives_figures_that_convert_to_altair(name, analysis):
    parts = getattr(analysis, name)()
    assert isinstance(parts, list)
    charts = [part.to_altair() for part in parts if hasattr(part, "to_altair")]
    assert charts and all(isinstance(chart, alt.TopLevelMixin) for chart in charts)


@pytest.mark.parametrize("name", TEXTS + EMPTY)
def test_a_section_is_a_list_that_is_empty_if_there_is_nothing_to_show(name, analysis):
    parts = getattr(analysis, name)()
    assert isinstance(parts, list)
    assert bool(parts) == (name in TEXTS)


def test_advice_takes_another_machine(analysis):
    text = "\n".join(map(str, analysis.advice(workers=[16], bandwidth="25Gbit")))
    assert "pipedream" in text
    assert text != "\n".join(map(str, analysis.advice(workers=None, bandwidth=None)))


def test_parameters_are_a_whole_study_or_change_an_existing_one(finished, tmp_path):
    out, empty = str(finished), str(tmp_path / "empty")
    stored = Study.load(finished / "study.yaml", repeats=5)
    assert notebook.study_of({"out": out, "repeats": 5, "models": None}) == stored
    assert notebook.study_of({"out": out, "models": "vgg11"}) == Study(models="vgg11")
    assert notebook.study_of({"out": empty, "seed": 1}) == Study.load("quickstart", seed=1)
    assert notebook.study_of({"out": out, "study_file": "sharding"}) == Study.load("sharding")
    with pytest.raises(InputError):
        notebook.study_of({"out": out, "In": ["# Parameters\nrepaets = 5\n"], "repaets": 5})


def test_the_released_explore_notebook_gives_a_widget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (cell,) = code_cells(NOTEBOOKS / "explore.ipynb")
    statements, _, last_line = "".join(cell["source"]).strip().rpartition("\n")
    namespace = {}
    exec(statements, namespace)
    assert isinstance(eval(last_line, namespace), ipywidgets.Widget)
