"""Which study a notebook works on, whatever its user has saved in it or in the others."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import altair as alt
import made_up
import nbformat
import pytest
from helpers import ROOT, forked_ranks, write_study, write_workload
from papermill.translators import translate_parameters

import ddlbench
from ddlbench import InputError, Study, notebook
from ddlbench.app import kernel, workflow
from ddlbench.core import folder as folders
from ddlbench.study import stored
from ddlbench.study.parameters import KEYS

FIRST, SECOND, THIRD, LAST = sorted(path.name for path in ROOT.glob("notebooks/[1-4]_*.ipynb"))
QUICKSTART = Study.load("quickstart")
MINE = "out = 'mine'\nmodels = 'vgg11'\nbatch_size = 7"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A checkout's notebooks/, which is the working folder in JupyterLab."""
    folder = tmp_path / "notebooks"
    folder.mkdir()
    for name in (FIRST, SECOND, THIRD, LAST):
        shutil.copy(ROOT / "notebooks" / name, folder)
    monkeypatch.chdir(folder)
    with alt.renderers.enable(alt.renderers.active):  # The last notebook changes the renderer.
        yield folder


def save(name, parameters="", cells=()):
    """Add lines to a notebook's parameter cell, and put other cells after its first call."""
    book = nbformat.read(name, as_version=4)
    (place,) = [n for n, it in enumerate(book.cells) if it.metadata.get("tags") == ["parameters"]]
    book.cells[place].source += f"\n{parameters}"
    book.cells[place + 2 : place + 2] = cells
    nbformat.write(book, name)


def execute(*cells, namespace=None):
    """Run cells as IPython would, without the seconds that a kernel takes."""
    namespace = namespace or {"In": [""]}
    for cell in cells:
        namespace["In"].append(cell)
        exec(cell, namespace)
    return namespace


def opening(name):
    """The parameter cell, and the cell that chooses the study."""
    return [it.source for it in nbformat.read(name, 4).cells if it.cell_type == "code"][:2]


def open_notebook(name, typed="", **injected):
    parameters, choice = opening(name)
    papermills = [translate_parameters("python3", "python", injected)] if injected else []
    namespace = execute(f"{parameters}\n{typed}" if typed else parameters, *papermills, choice)
    return namespace.get("chosen") or namespace["analysis"]


def store(study, folder):
    """Leave what planning does, as far as the choice of a study depends on it."""
    stored.save(folders.claim(folder), study.to_yaml())
    return Path(folder).resolve()


def prepare(typed="", **injected):
    chosen = open_notebook(FIRST, typed, **injected)
    store(chosen.study, chosen.folder)
    return chosen


# The later notebooks follow the first.


@pytest.mark.parametrize("typed", ["", "out = 'mine'", "batch_size = 7", MINE])
def test_what_is_set_in_the_first_notebook_holds_in_all(typed, capsys):
    assert prepare().study == QUICKSTART
    first = prepare(typed)
    for name in (SECOND, THIRD):
        capsys.readouterr()
        chosen = open_notebook(name)
        assert (chosen.study, chosen.folder) == (first.study, first.folder)
        shown = capsys.readouterr().out
        assert f"Folder: {first.folder}\n" in shown and first.study.to_yaml() in shown
    assert list(open_notebook(LAST).studies) == [first.folder]
    assert f"Folder: {first.folder}\n" in capsys.readouterr().out


def test_a_study_file_for_all_goes_to_the_folder_that_is_saved_in_the_first(here):
    prepare("out = 'mine'", models="vgg11")
    assert open_notebook(THIRD, models="vgg11").folder == here / "mine"
    assert open_notebook(THIRD, models="resnet20").folder == here / "results/quickstart"


def test_a_look_at_another_folder_does_not_redirect_the_benchmark(here):
    store(QUICKSTART, "other")
    prepare(MINE)
    assert open_notebook(SECOND, "out = 'other'").study == QUICKSTART
    assert open_notebook(THIRD).folder == here / "mine"


@pytest.mark.parametrize("name", [SECOND, THIRD])
def test_a_study_that_nobody_asked_for_is_refused(name, here):
    store(QUICKSTART, "results/quickstart")
    with pytest.raises(InputError, match="no study has been prepared"):
        open_notebook(name)
    prepare(MINE)
    for typed, injected in [("out = 'mien'\nrepeats = 2", {}), ("", {"out": "mien"})]:
        with pytest.raises(InputError, match=r'there is no study in .*/mien\. .* "mine"'):
            open_notebook(name, typed, **injected)
    assert not (here / "mien").exists()


def test_the_benchmark_stops_if_the_first_notebook_did_not_get_to_its_end():
    prepare()
    with pytest.raises(InputError, match="not a number"):
        open_notebook(FIRST, "workers = 'two'")
    with pytest.raises(InputError, match="refused its parameters"):
        open_notebook(THIRD)
    open_notebook(FIRST, "models = 'vgg11'")  # The folder still holds the quickstart.
    with pytest.raises(InputError, match="does not hold the study"):
        open_notebook(THIRD)


def test_the_benchmark_stops_if_the_first_notebook_was_edited_but_not_run(here):
    def save_later(parameters):
        os.utime(next(here.glob(".ddlbench/*.json")), (1e9, 1e9))
        save(FIRST, parameters)

    prepare("out = 'mine'")
    save_later("out = 'mine'")
    assert open_notebook(THIRD).folder == here / "mine"
    save_later("models = 'vgg11'")
    with pytest.raises(InputError, match="have changed since it ran"):
        open_notebook(THIRD)


def test_papermill_may_give_the_third_notebook_a_study_of_its_own():
    assert open_notebook(THIRD, out="new", models="vgg11").study == Study(models="vgg11")
    assert open_notebook(THIRD, out="new", steps=2).study == Study.load("quickstart", steps=2)
    assert open_notebook(THIRD, study_file="sharding").study == Study.load("sharding")


# Where the folders are.


def test_the_analysis_finds_what_make_study_made(here):
    with pytest.raises(InputError, match=r"quickstart does not exist\. Run 1_prepare"):
        open_notebook(LAST)
    prepare()
    for file in [*here.glob(".ddlbench/*.json"), *here.glob("results/*/plan.json")]:
        os.utime(file, (1e9, 1e9))
    made = here.parent / "results" / "quickstart"
    made_up.add(made, "ddp", 2, [100])
    assert list(open_notebook(LAST).studies) == [made]
    shutil.rmtree(here / "results")
    assert list(open_notebook(LAST, "out = 'results/quickstart'").studies) == [made]
    with pytest.raises(InputError, match=r'quikstart does not exist.* "\.\./results/quickstart"'):
        open_notebook(LAST, "out = 'results/quikstart'")


def test_a_new_study_does_not_take_over_the_folder_of_make_study(here):
    made = store(QUICKSTART, "../results/quickstart")
    assert open_notebook(FIRST).folder == made
    assert open_notebook(FIRST, "models = 'vgg11'").folder == here / "results/quickstart"


def test_a_public_analysis_does_not_name_its_folder(here, capsys):
    made_up.add(here / "secret", "ddp", 2, [100])
    open_notebook(LAST, out="secret", public=True)
    assert "secret" not in capsys.readouterr().out


# The parameter cell.


def test_the_examples_in_the_first_notebook_are_a_study():
    parameters, choice = opening(FIRST)
    uncommented = re.sub(r"(?m)^# (\w+ = )", r"\1", parameters)
    study = execute(uncommented, choice)["chosen"].study
    assert set(study.given()) == set(re.findall(r"(?m)^# (\w+) = ", parameters)) != set()


def test_a_key_stops_counting_when_its_line_is_deleted():
    parameters, choice = opening(FIRST)
    namespace = execute(f"{parameters}\nbatch_size = 7\nlr = 0.5", choice)
    execute(parameters, "lr = 0.25", choice, namespace=namespace)
    assert namespace["chosen"].study == Study.load("quickstart", lr=0.25)


def test_every_key_can_be_injected():
    cell = translate_parameters("python3", "python", dict.fromkeys(KEYS, 1))
    assert notebook.parameters(execute(opening(THIRD)[0], cell)) == dict.fromkeys(KEYS, 1)


@pytest.mark.parametrize("name", [FIRST, SECOND, THIRD])
@pytest.mark.parametrize("injected", [{"models": "resnet20"}, {"study_file": "s.yaml"}])
def test_an_injected_study_means_the_same_whatever_was_saved(name, injected, here, capsys):
    write_study(here / "s.yaml", models="resnet20")
    saved = f"{MINE}\nstudy_file = 'sharding'\ndetach = True\nmy_own_variable = 1"
    parameters, choice = opening(name)
    cell = translate_parameters("python3", "python", injected | {"out": "new"})
    later = "lr = 0.5\nmodels = 'lenet'\nout = 'mine'"
    chosen = execute(f"{parameters}\n{saved}", cell, later, choice)["chosen"]
    assert (chosen.study, chosen.folder) == (Study(models="resnet20"), here / "new")
    assert not chosen.detach
    assert re.search(r"Ignored.*batch_size = 7, lr = 0.5.*detach = True", capsys.readouterr().out)


def test_single_injected_keys_modify_the_study_that_is_saved_in_a_copy():
    chosen = open_notebook(THIRD, MINE, repeats=5)
    assert chosen.study == Study(models="vgg11", batch_size=7, repeats=5)


# With real kernels.


def papermill(name, *arguments):
    command = [sys.executable, "-m", "papermill", name, "executed.ipynb", *arguments]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(command, capture_output=True, text=True, env=env)


@slow
def test_a_file_of_a_few_keys_overrules_saved_values_and_papermill_says_so(here):
    save(FIRST, MINE)
    book = nbformat.read(FIRST, 4)
    book.cells = book.cells[:3]  # Planning would take seconds.
    nbformat.write(book, FIRST)
    done = papermill(FIRST, "-f", write_study(here / "s.yaml", steps=2))
    assert done.returncode == 0, done.stderr
    assert "whole study: models = 'vgg11', batch_size = 7" in done.stderr
    shown = nbformat.read("executed.ipynb", 4).cells[-1].outputs[0].data["text/plain"]
    assert shown.endswith(Study.load("quickstart", steps=2).to_yaml().strip())


@slow
def test_nothing_that_is_saved_in_the_shipped_notebooks_changes_a_run(here, monkeypatch):
    keys = write_workload(here) | {"steps": 2, "verify": False}
    model_file = here / "net.py"
    model_file.write_text(f"{model_file.read_text()}\nassert 'SAVED' not in os.environ\n")
    study = Study(**keys)
    for name in (FIRST, SECOND, THIRD, LAST):
        saved = "study_file = 'sharding'\nout = 'saved'\ndetach = True\npublic = True\nlr = 0.5"
        earlier = nbformat.v4.new_code_cell("# Parameters\nmomentum = 0.1\nout = 'injected'\n")
        earlier.metadata.tags = ["injected-parameters"]
        meddling = "%cd ..\n%env SAVED=1\nweight_decay = 0.5\nmore_folders = ['gone']"
        if name != LAST:
            meddling += (
                "\nfrom dataclasses import replace"
                "\nother = notebook.Study(models='vgg11')"
                "\nchosen = replace(chosen, study=other, folder='changed', detach=True)"
            )
        save(name, saved)
        book = nbformat.read(name, 4)
        place = 3 if name == LAST else 2
        book.cells.insert(place + 1, nbformat.v4.new_code_cell(meddling))
        book.cells.insert(place, earlier)
        nbformat.write(book, name)
    monkeypatch.setattr(kernel, "SHIPPED", here.parent)
    assert workflow.shipped_notebook("1_prepare") == here / FIRST
    before = set(here.parent.glob("*")) | set(here.glob("*"))

    with forked_ranks():
        results = ddlbench.run(study, "out")
    out = here / "out"
    assert list(results.status) == ["ok"]
    assert Study.load(out / "study.yaml") == Study(**keys, implementations="pytorch")
    after = set(here.parent.glob("*")) | set(here.glob("*"))
    assert after - before - {here / "__pycache__"} == {out}
    assert "Folder:" not in (out / "report.html").read_text()

    # The executed notebooks show their study, and choose it again when they are run.
    for name in (FIRST, SECOND, THIRD, LAST):
        cells = json.loads((out / "notebooks" / name).read_text())["cells"]
        assert f"Folder: {out}" in str(cells)
        code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        if name != LAST:
            chosen = execute(*code[:3])["chosen"]
            assert (chosen.study, chosen.folder) == (Study.load(out / "study.yaml"), out)


def test_a_parameter_cell_that_was_typed_over_is_read_as_it_stands():
    namespace = execute(f"{MINE}\nlr = 0.5")
    assert notebook.choose_study(namespace).study.lr == [0.5]
    namespace["In"].append("chosen = notebook.choose_study(globals())")
    execute(f"{MINE}\n# lr = 0.5", namespace=namespace)
    assert notebook.choose_study(namespace).study.lr is None
    with pytest.raises(InputError, match='did you mean "margin"'):
        notebook.choose_study(execute(f"{MINE}\nmargn = 0.1"))
