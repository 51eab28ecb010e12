"""The command `ddlbench export`: what it chooses and refuses, its folder, and its job script."""

import ast
import os
import re
import shutil
import subprocess
import tarfile

import pytest
import torch
import yaml
from exports import TOLERANCE, check_is_clean, difference, train, without_ddlbench
from helpers import ROOT, ask, benchmark, ddlbench, files_in, write_workload

from ddlbench import InputError
from ddlbench.analysis.results import stored_runs
from ddlbench.core import records
from ddlbench.export import choosing, writing
from ddlbench.export.literals import LINE_LENGTH, constant

AWKWARD = """50% of $HOME's "naïve" %j"""
KEYS = {"workers": 2, "steps": 6, "save_weights": True, "verify": False}
CHANGEABLE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

DEPTH = 2
SAMPLES = 32

def model(shape, classes):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(DEPTH)))

def data():
    samples = TensorDataset(torch.randn(SAMPLES, 4), torch.arange(SAMPLES) % 4)
    return samples, samples
"""


def runs_of(study):
    return {run.config.implementation: run for run in stored_runs(study)}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its model's file has the name of one that a user's script might have, and a neighbour."""
    home = tmp_path_factory.mktemp("export") / AWKWARD
    home.mkdir()
    keys = write_workload(home) | KEYS | {"models": f"{home}/train.py:mlp"}
    (home / "net.py").rename(home / "model.py")
    (home / "train.py").write_text("from model import mlp\n")
    names = "pytorch, ddp, pipedream, gpipe, pipedream-flush"
    benchmark(home / "study", **keys, implementations=names, cuts=[2], microbatches=2)
    return home / "study"


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "copy")


def change_spec(run, **settings):
    path = run.task_folder / "spec.json"
    spec = records.read(path)
    records.write(path, spec | {"config": spec["config"] | settings})


def on_loopback(*command):
    """torchrun's store listens on every address, so it gets a network that has only loopback."""
    return ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *command]


@pytest.mark.parametrize("text", ["it's", 'say "x"', "a\\b\n{x}", "猫" * 60, "a b/" * 80, '"""'])
def test_text_stays_text(text):
    source = constant("NAME", {"key": [text, (text,)]})
    assert ast.literal_eval(source.removeprefix("NAME = ")) == {"key": [text, (text,)]}
    assert max(map(len, source.splitlines())) <= LINE_LENGTH


def test_a_folder_that_is_no_study(tmp_path):
    result = ddlbench("export", tmp_path, "--to", tmp_path / "out")
    assert (result.returncode, result.stderr) == (
        2,
        f"ddlbench: {tmp_path} is not a study folder\n",
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
class TestChoice:
    def test_the_leader_of_an_undecided_study(self, study, tmp_path):
        before = files_in(study.parent)
        result = ddlbench("export", study, "--to", tmp_path / "out")
        assert result.returncode == 0, result.stderr
        fastest = max(stored_runs(study), key=lambda run: run.outcome["samples_per_second"])
        readme = (tmp_path / "out" / "README.md").read_text()
        assert fastest.config.id in readme
        assert "undecided" in result.stdout and "undecided" in readme
        assert files_in(study.parent) == before

    def test_unknown_and_ambiguous_configurations(self, copy):
        runs = runs_of(copy)
        assert choosing.choose(copy, runs["ddp"].config.id[:8]).config == runs["ddp"].config
        with pytest.raises(InputError, match='no configuration "nothing"') as error:
            choosing.choose(copy, "nothing")
        assert all(run.config.id in str(error.value) for run in runs.values())
        change_spec(runs["pytorch"], implementation="ddp")
        with pytest.raises(InputError, match=r"ambiguous.*\n.*ddp on 1 worker.*\n.*ddp on 2 work"):
            choosing.choose(copy, "ddp")

    def test_several_workloads(self, copy):
        change_spec(runs_of(copy)["ddp"], model="other")
        with pytest.raises(InputError, match=r"(?s)2 workloads.*other on.*\(recommended\)"):
            choosing.choose(copy, None)

    @pytest.mark.parametrize(
        ("settings", "reason"),
        [
            ({"phase": "inference"}, "only training can be exported"),
            ({"implementation": "chunked"}, "uses chunked, for which there is no script"),
            ({"bucket_mb": 8}, "has bucket_mb: 8, which export cannot carry over"),
        ],
    )
    def test_what_has_no_script(self, copy, settings, reason):
        run = runs_of(copy)["ddp"]
        change_spec(run, **settings)
        with pytest.raises(InputError, match=reason):
            choosing.choose(copy, run.config.from_settings(run.config.settings() | settings).id)

    def test_runs_that_have_not_finished(self, copy):
        runs = runs_of(copy)
        (runs.pop("ddp").task_folder / "result.json").unlink()
        with pytest.raises(InputError, match=r"\(ddp\) has no finished run to export \(pending"):
            choosing.choose(copy, "ddp")
        for run in runs.values():
            (run.task_folder / "result.json").unlink()
        with pytest.raises(InputError, match="copy has no finished run"):
            choosing.choose(copy, None)

    def test_a_run_that_failed_verification(self, tmp_path):
        """A buffer that follows the batches differs wherever they are split."""
        keys = write_workload(tmp_path, "drifting") | KEYS | {"verify": True}
        with (tmp_path / "net.py").open("a") as file:
            file.write(
                "def drifting(shape, classes):\n"
                "    model = mlp(shape, classes)\n"
                "    model.register_buffer('seen', torch.zeros(()))\n"
                "    def note(self, x): self.seen += self.training * x[0].detach().sum()\n"
                "    model.register_forward_pre_hook(note)\n"
                "    return model\n"
            )
        benchmark(tmp_path / "study", **keys, implementations="ddp")
        with pytest.raises(InputError, match=r"failed verification.*seen"):
            choosing.choose(tmp_path / "study", "ddp")
        with pytest.raises(InputError, match="recommends nothing"):
            choosing.choose(tmp_path / "study", None)

    @pytest.mark.parametrize(
        ("name", "warning"),
        [
            ("pipedream", "Only ddlbench implements .* the closest: pipedream-flush"),
            ("gpipe", "torchgpipe.* the closest: gpipe-dist"),
        ],
    )
    def test_the_closest_pipeline(self, study, tmp_path, name, warning):
        """Both schedules that stand in make the updates of pipedream-flush."""
        result = writing.export(study, tmp_path / "out", name)
        assert re.search(warning, result.warnings[0])
        assert re.search(warning, " ".join((tmp_path / "out" / "README.md").read_text().split()))
        has_succeeded, printed = train(tmp_path / "out", workers=2)
        assert has_succeeded, printed
        flush = runs_of(study)["pipedream-flush"]
        assert difference(tmp_path / "out" / "weights.pt", flush) < TOLERANCE

    def test_the_closest_to_unequal_replicas(self, copy):
        run = runs_of(copy)["pipedream"]
        change_spec(run, workers=3, workers_per_node=3, layout="2-1")
        records.write(run.task_folder / "result.json", run.outcome | {"layout": "2-1"})
        subject = choosing.choose(copy, "pipedream")
        assert (subject.config.workers, subject.mesh.replicas) == (2, [1, 1])
        assert "the layout is 1-1 on 2 workers, and not 2-1" in subject.warnings[-1]


@pytest.mark.slow
class TestFolder:
    def test_a_users_folder_is_left_alone(self, study, tmp_path):
        (tmp_path / "train.py").write_text("mine")
        before = files_in(tmp_path)
        with pytest.raises(InputError, match=r"not an earlier export, and holds train\.py"):
            writing.export(study, tmp_path, "ddp")
        with pytest.raises(InputError, match="is not a folder"):
            writing.export(study, tmp_path / "train.py", "ddp")
        assert files_in(tmp_path) == before

    def test_an_export_is_replaced_only_while_it_is_unchanged(self, study, tmp_path):
        writing.export(study, tmp_path, "pipedream-flush")
        (tmp_path / "weights.pt").write_text("trained")
        writing.export(study, tmp_path, "ddp")
        assert "DistributedDataParallel" in (tmp_path / "train.py").read_text()
        assert not (tmp_path / "study_stages.py").exists()
        assert (tmp_path / "weights.pt").read_text() == "trained"

        with (tmp_path / "study_loss.py").open("a") as file:
            file.write("# mine\n")
        before = files_in(tmp_path)
        with pytest.raises(InputError, match=r"your own changes in study_loss\.py"):
            writing.export(study, tmp_path, "pytorch")
        assert files_in(tmp_path) == before

    def test_code_that_has_changed_or_moved(self, study, tmp_path):
        neighbour = study.with_name("model.py")
        kept = neighbour.rename(tmp_path / "kept.py")
        try:
            with pytest.raises(InputError, match=r"model\.py has been moved or deleted"):
                writing.export(study, tmp_path / "out", "ddp")
            neighbour.write_text(kept.read_text().replace("Tanh", "ReLU"))
            with pytest.raises(InputError, match=r"model\.py has changed since the study"):
                writing.export(study, tmp_path / "out", "ddp")
        finally:
            kept.replace(neighbour)
        assert not (tmp_path / "out").exists()

    def test_a_folder_of_the_released_version(self, tmp_path):
        """It is stored without its data, which any study of the same dataset prepares again."""
        with tarfile.open(ROOT / "tests" / "released" / "finished.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        released = tmp_path / "finished"
        with pytest.raises(InputError, match="the prepared data is missing"):
            writing.export(released, tmp_path / "out", "pipedream")
        benchmark(tmp_path / "new", device="cpu", steps=1, repeats=1, verify=False)
        (prepared,) = (tmp_path / "new").glob("data/*/x_train.npy")
        shutil.copytree(prepared.parent, released / stored_runs(released)[0].task.data.location)
        writing.export(released, tmp_path / "out", "pytorch")
        has_succeeded, printed = train(tmp_path / "out", 1)
        assert has_succeeded, printed
        first = next(run for run in stored_runs(released) if run.config.workers == 1)
        losses = [point["train_loss"] for point in first.read_curve()]
        loss = float(re.search(r"loss (\S+),", printed)[1])
        assert loss == pytest.approx(sum(losses) / len(losses), abs=2e-3)


@pytest.mark.slow
class TestRunning:
    def test_ddlbench_cannot_be_imported_there(self, tmp_path):
        (tmp_path / "train.py").write_text("import ddlbench")
        has_succeeded, printed = train(tmp_path, workers=1)
        assert not has_succeeded and "ddlbench is not installed here" in printed

    def test_the_flags(self, study, tmp_path):
        folder, saved = tmp_path / "out", tmp_path / "new" / "two.pt"
        writing.export(study, folder, "ddp")
        has_succeeded, printed = train(folder, 2, "--epochs", "2", "--save", str(saved))
        assert has_succeeded and "step 10 of 10: loss" in printed
        assert train(folder, 2, "--steps", "10")[0]
        torch.testing.assert_close(torch.load(saved), torch.load(folder / "weights.pt"))
        # The run made eleven steps, and the comparison of weights has to notice one fewer.
        assert difference(saved, runs_of(study)["ddp"]) > 100 * TOLERANCE
        has_succeeded, printed = train(folder, 1)
        assert not has_succeeded and "for 2 workers, but 1 were started" in printed

    def test_changes_to_the_users_files_are_followed_or_refused(self, tmp_path):
        own = tmp_path / "own.py"
        own.write_text(CHANGEABLE)
        keys = KEYS | {"models": f"{own}:model", "datasets": f"{own}:data", "device": "cpu"}
        keys |= {"implementations": "gpipe-dist", "cuts": [1], "batch_size": 8, "breakdown": False}
        benchmark(tmp_path / "study", **keys, repeats=1)
        result = writing.export(tmp_path / "study", tmp_path / "out")
        assert "undecided" not in " ".join(result.warnings)  # It has no rival.
        own.write_text(CHANGEABLE.replace("SAMPLES = 32", "SAMPLES = 160"))
        has_succeeded, printed = train(tmp_path / "out", 2, "--epochs", "1")
        assert has_succeeded and "step 20 of 20" in printed
        # Python's cached bytecode would miss this edit, which keeps the file's size and time.
        edited_at = own.stat().st_mtime
        own.write_text(CHANGEABLE.replace("DEPTH = 2", "DEPTH = 13"))
        os.utime(own, (edited_at, edited_at))
        has_succeeded, printed = train(tmp_path / "out", 2)
        assert not has_succeeded and "layers have changed" in printed

    @pytest.mark.needs("namespaces")
    def test_the_local_job_script_under_torchrun(self, study, tmp_path):
        folder = tmp_path / AWKWARD
        writing.export(study, folder, "ddp")
        check_is_clean(folder)
        command = on_loopback("bash", folder / "job.sbatch")
        subprocess.run(command, env=without_ddlbench(), cwd=tmp_path, check=True, timeout=240)
        assert difference(folder / "weights.pt", runs_of(study)["ddp"]) < TOLERANCE

    @pytest.mark.needs("cuda_stand_in")
    def test_the_code_for_gpus_on_the_stand_in(self, study, copy, stand_in, tmp_path):
        """The stand-in computes with the CPU's kernels, so the weights are those of the CPU."""
        for name in ("ddp", "pipedream-flush"):
            change_spec(runs_of(copy)[name], device="cuda", backend="nccl", tf32=True)
            writing.export(copy, tmp_path / name, name)
            check_is_clean(tmp_path / name)
            assert 'torch.device("cuda"' in (tmp_path / name / "study_workers.py").read_text()
            has_succeeded, printed = train(tmp_path / name, 2, stand_in=stand_in)
            assert has_succeeded, printed
            assert difference(tmp_path / name / "weights.pt", runs_of(study)[name]) < TOLERANCE

    def test_a_sites_job_script(self, copy, tmp_path):
        image = tmp_path / "image.sif"
        image.touch()
        site = {"extends": "lumi", "account": "p1", "image": str(image), "env": {"A": "b c"}}
        (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
        records.write(copy / "planned-study.json", {"text": f"site: {tmp_path}/site.yaml"})
        change_spec(runs_of(copy)["ddp"], device="cuda", backend="nccl", workers_per_node=1)
        result = writing.export(copy, tmp_path / "out", "ddp")
        script = (tmp_path / "out" / "job.sbatch").read_text()
        for option in ("account=p1", "partition=small-g", "nodes=2", "gpus-per-node=1"):
            assert f"#SBATCH --{option}\n" in script
        for words in ("module load lumi-aif", "export A='b c'", "singularity run", str(image)):
            assert words in script
        assert f"source={copy}" in script and f"source={tmp_path}/out" in script
        assert "never been run on a real GPU" in " ".join(result.differences)

        (tmp_path / "site.yaml").unlink()
        with pytest.raises(InputError, match="the job script needs the study's site"):
            writing.export(copy, tmp_path / "out", "ddp")

    @pytest.mark.needs("slurm")
    @pytest.mark.needs("horovod")
    def test_two_nodes_under_slurm(self, lab, workload, tmp_path):
        site = {"extends": f"{lab}/site.yaml", "setup": "echo the site is set up"}
        (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
        keys = {"site": str(tmp_path / "site.yaml"), "workers_per_node": 1, "pack": True}
        benchmark(tmp_path / "study", **workload | KEYS | keys, implementations="fsdp, horovod")
        for name, run in runs_of(tmp_path / "study").items():
            folder = tmp_path / AWKWARD / name
            writing.export(tmp_path / "study", folder, name)
            command = ["sbatch", "--wait", "--parsable", folder / "job.sbatch"]
            job = subprocess.run(command, env=without_ddlbench(), capture_output=True, text=True)
            job_id = job.stdout.strip()
            log = (folder / f"train-{job_id}.log").read_text()
            assert job.returncode == 0, log
            assert "the site is set up" in log and "samples/s" in log
            assert "NumNodes=2" in ask("scontrol", "show", "job", job_id)
            assert difference(folder / "weights.pt", run) < TOLERANCE
