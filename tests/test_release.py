"""What is published: the wheel, and the reference study."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile

import pytest
import yaml
from helpers import ROOT

import reference
from ddlbench import Study, __version__, load_results
from ddlbench.core.resources import shipped_yaml


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_its_licence_and_the_citation_its_version(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert f"ddlbench-{__version__}.dist-info/licenses/LICENSE" in names
    assert not [name for name in names if "__pycache__" in name or "/results/" in name]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == __version__


@pytest.mark.slow
def test_the_wheel_runs_the_quickstart_from_an_empty_folder(wheel, tmp_path):
    """Its dependencies are borrowed from this environment, which would take minutes to copy."""
    home, empty = tmp_path / "venv", tmp_path / "empty"
    venv.create(home, symlinks=True)
    empty.mkdir()
    (packages,) = home.glob("lib/*/site-packages")
    install = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install"]
    subprocess.run([*install, "--no-deps", "--no-index", "--quiet", wheel], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def installed(program, *arguments, **more):
        command = [home / "bin" / program, *arguments]
        return subprocess.run(command, cwd=empty, env=env | more, capture_output=True, text=True)

    assert str(packages) in installed("python", "-c", "import ddlbench; print(ddlbench)").stdout
    shorter = ["repeats=1", "workers=2", "epochs=1", "trace=false"]
    done = installed("ddlbench", "run", "quickstart", "--out", "out", "--set", *shorter)
    assert done.returncode == 0, done.stderr
    results = load_results(empty / "out").query("implementation != 'horovod'")
    assert list(results.status) == ["ok"] * 4 and results.accuracy.min() > 0.5
    assert "Predicted beside measured" in (empty / "out" / "report.html").read_text()
    done = installed("ddlbench", "build-horovod", CXX="no-compiler", XDG_CACHE_HOME=str(tmp_path))
    assert done.returncode == 1 and "no-compiler is not on PATH" in done.stderr


def contents(report):
    """Its words and tables, and the figures of its charts."""
    page = report.read_text(encoding="utf-8")
    charts = re.findall(r'"application/json">({"laptop".*?)</script>', page, re.DOTALL)
    words = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", page, flags=re.DOTALL).split()
    return " ".join(words), [json.loads(chart)["laptop"]["datasets"] for chart in charts]


@pytest.mark.slow
def test_the_reference_report_is_what_its_records_give_today(tmp_path):
    """After a change that is meant to alter it, run `python benchmarks/reference.py`."""
    reference.rebuild(tmp_path)
    words, charts = contents(reference.HOME / "report.html")
    assert len(charts) > 3 and "CPU workers on one host" in words
    assert contents(tmp_path / "report.html") == (words, charts)


def test_the_reference_records_are_small_whole_and_of_the_shipped_studies(tmp_path):
    assert sum(file.stat().st_size for file in reference.HOME.iterdir()) < 5e6
    folders = reference.unpack(tmp_path)
    assert tuple(folder.name for folder in folders) == reference.PARTS
    results = load_results(*folders)
    assert len(results) == 290 and set(results.status) == {"ok"} and results.verified.all()
    studies = shipped_yaml("studies")
    speed = studies["reference"], {"repeats": "auto", "budget": "25min", "steps": 40, "exclude": []}
    files_and_changes = {
        "accuracy": (studies["reference-accuracy"], {"repeats": "auto", "budget": "50min"}),
        "slow-link": (reference.HOME / "slow-link.yaml", {}),
    }
    for link in reference.LINKS:
        files_and_changes[link] = speed
        files_and_changes[f"language-{link}"] = reference.HOME / "small-llama" / "study.yaml", {}
    for folder in folders:
        file, changes = files_and_changes[folder.name]
        stored, shipped = (yaml.safe_load(it.read_text()) for it in (folder / "study.yaml", file))
        stored = {k: v for k, v in stored.items() if k not in ("site", "memory_run")}
        if folder.name.startswith("language"):
            assert stored["models"] == "./small-llama"
            stored["models"] = shipped["models"] = str(file.parent)
        assert Study(**stored) == Study(**shipped | changes)
    with tarfile.open(reference.HOME / "records.tar.xz") as archive:
        assert not [
            m.name for m in archive if re.search(rb'[" ]/\w', archive.extractfile(m).read())
        ]
