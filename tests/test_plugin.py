"""An implementation from another package, with an option and a cost model of its own.

plugin_example/ is that package. Entry points are read once per process, so the tests that install
it run ddlbench in a new one.
"""

import json
import math
import os
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import made_up
import pytest
from helpers import ddlbench, write_study, write_workload

from ddlbench import Study
from ddlbench.advisor.costs import CostModel
from ddlbench.advisor.data_parallel import DDPCosts
from ddlbench.advisor.launches import Forecast
from ddlbench.advisor.partition import LayerCost
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import predict
from ddlbench.analysis.results import stored_runs
from ddlbench.analysis.sections import Analysis
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import ACCUMULATION, Option
from ddlbench.implementations import descriptions
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, Description

EXAMPLE = Path(__file__).parent / "plugin_example"
MIB = 2**20
#: On half of the batch, the passes take 0.6 s. The gradient is 40 MiB.
LAYERS = [LayerCost(0.1, 0.2, 0, 10 * MIB, 0, 0)] * 4

CLASHING = """
from ddlbench.core.options import Option
from ddlbench.implementations.descriptions import Description

CLASHING = Description("clashing", "", "nowhere:Trainer", options=(Option("lr", float, ""),))
"""


def install(site_packages, entry_points):
    """Write the metadata that pip would, and return an environment in which it is found."""
    metadata = site_packages / "example-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    lines = [f"{name} = {value}" for name, value in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[ddlbench.implementations]", *lines]))
    paths = [site_packages, EXAMPLE, os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    entry_points = project["entry-points"]["ddlbench.implementations"]
    return install(tmp_path_factory.mktemp("site-packages"), entry_points)


def invented_study(folder, implementation, variants=({},)):
    """A finished study. Its link has a latency of 0.05 s and carries 100 MiB/s."""
    made_up.add(folder, "pytorch", 1, [50.0])
    for extra in variants:
        made_up.add(folder, implementation, 2, [50.0], extra=extra)
    links = {"between": made_up.link(100 * MIB, latency=0.05)}
    return made_up.profile(folder, LAYERS, links=links, copy_seconds_per_byte=0.001 / MIB)


# The option.


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("0", "chunks: must be greater than or equal to 1, not 0"),
        ("many", 'chunks: "many" is not a number'),
    ],
)
def test_a_wrong_value_is_refused_before_anything_is_made(installed, tmp_path, typed, message):
    out = tmp_path / "out"
    done = ddlbench("run", "quickstart", "--out", out, "--set", f"chunks={typed}", env=installed)
    assert done.returncode == 2 and message in done.stderr
    assert "Traceback" not in done.stderr and not out.exists()


def test_the_option_is_unknown_without_the_plug_in():
    done = ddlbench("plan", "quickstart", "--set", "chunks=2")
    assert done.returncode == 2 and re.search('unknown .*"chunks"', done.stderr)


def test_a_plug_in_whose_option_clashes_is_left_out_with_a_warning(tmp_path):
    environment = install(tmp_path, {"clashing": "clashing:CLASHING"})
    (tmp_path / "clashing.py").write_text(CLASHING)
    done = ddlbench("plan", "quickstart", "--set", "implementations=clashing", env=environment)
    assert 'clashing:CLASHING was not added: the name of its option "lr" is taken' in done.stderr
    assert done.returncode == 2 and 'unknown implementation "clashing"' in done.stderr


@pytest.fixture
def add(monkeypatch):
    """Adds an implementation with these options, for the length of one test."""
    monkeypatch.setattr(descriptions, "IMPLEMENTATIONS", dict(IMPLEMENTATIONS))

    def add(name, *options):
        descriptions._add_plug_in(Description(name, "", "nowhere:Trainer", options=options))

    return add


def test_an_option_cannot_take_a_name_that_means_something_else(add):
    attributes = [name for name in dir(Study) if not name.startswith("_")]
    notebooks = ["out", "detach", "public", "study_file", "more_folders"]
    for name in [*attributes, *notebooks, "model_size", "workers", "data_fingerprint"]:
        with pytest.raises(ValueError, match=f'the name of its option "{name}" is taken'):
            add("mine", Option(name, int, ""))
    with pytest.raises(ValueError, match="in lower case"):
        add("mine", Option("Bucket-MB", int, ""))
    assert "mine" not in descriptions.IMPLEMENTATIONS


def test_implementations_may_share_an_option_but_not_only_its_name(add):
    shared = Option("rounds", int, "")
    add("first", shared, ACCUMULATION)
    add("second", shared, "backend")
    with pytest.raises(ValueError, match='"rounds" is taken'):
        add("third", Option("rounds", float, ""))
    with pytest.raises(ValueError, match='the name "ddp" is taken'):
        add("ddp")
    assert list(descriptions.IMPLEMENTATIONS)[-2:] == ["first", "second"]


# The cost model.


def test_advice_has_a_row_for_each_value_and_follows_the_cost_model(installed, tmp_path):
    invented_study(tmp_path, "chunked", [{"chunks": 1}, {"chunks": 9}])
    done = ddlbench("advise", tmp_path, env=installed)
    rows = re.findall(r"^\d +(\w+(?: \(.*?\))?) .*? ~(\S+) .*? ~(\S+)", done.stdout, re.MULTILINE)
    # A step has 0.6 s of passes, 0.4 s on the wire, 0.12 s of copying, and 0.05 s per chunk.
    # That makes 1.17 s and 1.57 s for 64 samples. The baseline holds 40 MiB each of weights,
    # momentum and gradients, and 10 MiB for the layer at work. The flat copy is 40 MiB more.
    assert rows == [
        ("chunked (chunks 1)", "54.7", "170"),
        ("pytorch", "53.3", "130"),
        ("chunked (chunks 9)", "40.8", "170"),
    ]
    resized = ddlbench("advise", tmp_path, "--workers", "8", env=installed).stdout
    assert re.findall(r"chunked \(chunks (\d)\) +8 ", resized) == ["1", "9"]


class SmallBuckets(DDPCosts):
    bucket_bytes = MIB


def test_a_built_in_cost_model_can_be_used_or_extended(monkeypatch, tmp_path):
    profile = Profile.load(invented_study(tmp_path, "mine"))

    def seconds(cost_model):
        description = Description("mine", "", "nowhere:Trainer", cost_model=cost_model)
        monkeypatch.setitem(IMPLEMENTATIONS, "mine", description)
        config = replace(made_up.BASE, implementation="mine", workers=2)
        return predict(profile, config, Mesh([2])).seconds

    # The forward pass ends at 0.2 s, and then a layer's gradient is ready every 0.11 s. DDP's
    # second bucket is full only with the last layer, at 0.64 s, and takes 0.35 s to send.
    assert seconds("ddlbench.advisor.data_parallel:DDPCosts") == pytest.approx(0.99)
    # With a bucket per layer, the link is busy from 0.31 s on, with four messages of 0.15 s.
    assert seconds(f"{__name__}:SmallBuckets") == pytest.approx(0.91)


class Raising(CostModel):
    def overheads(self):
        raise OSError("no table in /home/someone/table.csv")


class Refusing(CostModel):
    def buffer_bytes(self):
        raise Unsupported("it was only ever timed on GPUs")


class Impossible(CostModel):
    def overheads(self):
        return {"guessing": math.nan}


@pytest.mark.parametrize(
    ("cost_model", "reason"),
    [
        ("uninstalled", "it is not installed here"),
        (None, "it has no cost model"),
        ("nowhere:Costs", "its cost model nowhere:Costs cannot be imported: ModuleNotFoundError"),
        ("math:pi", "its cost model math:pi does not extend"),
        (f"{__name__}:Raising", "Raising failed with OSError: no table in ..."),
        (f"{__name__}:Refusing", "it was only ever timed on GPUs"),
        (f"{__name__}:Impossible", "Impossible gave an impossible step of nan seconds"),
    ],
)
def test_without_a_working_cost_model_only_its_own_prediction_is_missing(
    monkeypatch, tmp_path, cost_model, reason
):
    if cost_model != "uninstalled":
        description = Description("mine", "", "nowhere:Trainer", cost_model=cost_model)
        monkeypatch.setitem(IMPLEMENTATIONS, "mine", description)
    invented_study(tmp_path, "mine")

    analysis = Analysis(tmp_path)
    _, _, table, *_, note = analysis.advice()
    assert [row["implementation"] for row in table.rows] == ["pytorch"]
    assert note.text.startswith("No prediction for mine on 2: ") and reason in note.text
    assert len(analysis.predictions()[2].rows) == 1

    baseline, mine = (run.task for run in stored_runs(tmp_path))
    forecast = Forecast([baseline, mine], tmp_path)
    assert forecast.seconds(baseline) and forecast.seconds(mine) is None


# One real study.


@pytest.fixture(scope="module")
def study(installed, tmp_path_factory):
    """Its file gives the option one value, and the command line replaces that by three."""
    home = tmp_path_factory.mktemp("plugin")
    keys = {"implementations": ["pytorch", "chunked"], "workers": 2, "chunks": 7}
    keys |= {"steps": 3, "warmup_steps": 1, "breakdown": True}
    file = write_study(home / "study.yaml", **write_workload(home) | keys)
    done = ddlbench("run", file, "--out", home / "out", "--set", "chunks=1,4,999", env=installed)
    assert done.returncode == 0, done.stderr
    return home / "out"


def results(folder, **options):
    return json.loads(ddlbench("results", folder, "--format", "json", **options).stdout)


@pytest.mark.slow
def test_the_option_multiplies_only_its_own_runs_and_reaches_the_trainer(study, installed):
    runs = results(study, env=installed)
    assert [(run["implementation"], run["chunks"], run["status"]) for run in runs] == [
        ("pytorch", None, "ok"),
        ("chunked", 1, "ok"),
        ("chunked", 4, "ok"),
        ("chunked", 999, "unsupported"),
    ]
    assert runs[-1]["reason"] == "435 weights cannot be sent in 999 chunks"
    assert all(run["verified"] for run in runs[:3])
    assert len({run["config_id"] for run in runs}) == len({run["run_id"] for run in runs}) == 4


@pytest.mark.slow
def test_the_report_names_a_series_for_each_value_and_predicts_it(study):
    page = (study / "report.html").read_text()
    assert "No prediction for chunked" not in page
    figures = "\n".join(map(repr, Analysis(study).figures()))
    for name in ("chunked (chunks 1)", "chunked (chunks 4)"):
        assert name in figures and name in page


@pytest.mark.slow
def test_the_folder_still_reports_when_the_plug_in_is_gone(study, installed):
    assert results(study) == results(study, env=installed)
    before = (study / "report.html").read_text()
    try:
        done = ddlbench("report", study)
        assert done.returncode == 0, done.stderr
        page = (study / "report.html").read_text()
    finally:
        (study / "report.html").write_text(before)
    assert "chunked (chunks 4)" in page and "it is not installed here" in page
