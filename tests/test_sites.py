"""Site files, and the job scripts that they lead to."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from helpers import ask, lab_cluster

from ddlbench import InputError, Study
from ddlbench.app import overview
from ddlbench.app.workflow import plan_study
from ddlbench.core import snapshot
from ddlbench.launch.execution import jobs_of
from ddlbench.launch.launchers import describe_site, job_script, report_script
from ddlbench.study import sites


@pytest.fixture
def site(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_text(text if isinstance(text, str) else yaml.safe_dump(text))
        return str(tmp_path / name)

    return write


@pytest.fixture
def jobs(workload):
    def plan(site, **keys):
        keys = workload | {"device": "auto", "implementations": "ddp", "site": site} | keys
        planned = plan_study(Study(**keys))
        return jobs_of(planned, planned.to_do(None))

    return plan


def script(job):
    text = job_script(job, Path("/s"))
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    return text


def options(job):
    return set(re.findall("#SBATCH (.*)", script(job)))


@pytest.mark.parametrize(
    ("name", "workers", "expected"),
    [
        ("snellius", 8, "--partition=gpu_a100 --gpus-per-node=4 --cpus-per-task=18 --mem=491520M"),
        ("snellius-h100", 1, "--partition=gpu_h100 --cpus-per-task=16 --mem=184320M"),
        ("puhti", 2, "--partition=gpu --gres=gpu:v100:2,nvme:200 --cpus-per-task=10 --mem=163840M"),
        ("mahti", 2, "--partition=gpusmall --gres=gpu:a100:2,nvme:200 --cpus-per-task=32"),
        ("mahti", 4, "--partition=gpumedium --gres=gpu:a100:4,nvme:200"),
        ("lumi", 2, "--partition=small-g --gpus-per-node=2 --cpus-per-task=7 --mem=122880M"),
        ("lumi", 8, "--gpus-per-node=8 --exclusive --ntasks-per-node=8"),
        ("roihu", 4, "--partition=gpumedium --gres=gpu:gh200:4 --cpus-per-task=72"),
    ],
)
def test_the_shipped_sites_ask_for_what_their_centres_publish(site, jobs, name, workers, expected):
    (job,) = jobs(site({"extends": name, "account": "p1"}), workers=workers)
    assert {*expected.split(), "--account=p1", "--time=60"} <= options(job)
    assert "gpus-per-task" not in script(job)  # it would hide the peers' devices from NCCL
    has_core_masks = "mask_cpu:0xfe000000000000,0xfe00000000000000,0xfe0000," in script(job)
    is_whole_lumi_node = (name, workers) == ("lumi", 8)
    assert has_core_masks == is_whole_lumi_node


def test_a_plan_of_1024_workers(site, jobs):
    path = site({"extends": "puhti", "price": 2, "currency": "EUR", "billing_units": 60})
    keys = {"datasets": "mnist", "synthetic": True, "models": "lenet", "scaling": "weak"}
    (job,) = jobs(path, **keys, workers=1024, timeout="29min")
    assert {"--nodes=256", "--ntasks=1024", "--ntasks-per-node=4", "--time=30"} <= options(job)
    assert "srun --nodes=256 --ntasks=1024 --cpus-per-task=10 --distribution=plane=4" in script(job)
    bound = "At most 512 device-hours, 30,720 billing units, 1,024.00 EUR."
    assert repr(overview.jobs([job])[-1]) == bound


def test_whole_nodes_are_charged_and_no_limit_is_no_bound(site, jobs):
    base = {"gpus_per_node": 4, "cores_per_node": 72}
    (job,) = jobs(site(base | {"exclusive": True, "time_limit": "2h"}))
    assert job.device_hours == 8 and "--exclusive" in options(job)
    assert "no bound" in repr(overview.jobs(jobs(site(base)))[-1])


def test_jobs_go_repeat_by_repeat_and_pack_keeps_that_order(site, jobs):
    big = site("{gpus_per_node: 4, cores_per_node: 72}")
    keys = {"implementations": "ddp, gpipe", "workers": [4, 8], "lr": [1, 2], "cuts": [1, 2, 3]}
    unpacked = jobs(big, **keys, repeats=3)
    assert [len(job.tasks) for job in unpacked] == [2] * 9
    assert [job.tasks[0].repeat for job in unpacked] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    subjects = tuple(job.name.split("-r")[0] for job in unpacked)
    orders = {subjects[0:3], subjects[3:6], subjects[6:9]}
    assert len(orders) > 1
    gpipe = next(job for job in unpacked if job.name.startswith("gpipe"))
    assert {"--nodes=1", "--ntasks=1", "--cpus-per-task=32", "--gpus-per-node=4"} <= options(gpipe)
    four, eight = sorted(
        jobs(big, **keys, repeats=3, pack=True), key=lambda job: job.resources.nodes
    )
    assert [task.repeat for task in four.tasks] == [0] * 4 + [1] * 4 + [2] * 4
    assert len(eight.tasks) == 6 and "--ntasks=4" in options(four)
    assert "srun --nodes=1 --ntasks=1 --cpus-per-task=32" in script(four)


def test_a_partition_is_chosen_by_size_and_time(site, jobs):
    partitions = [{"name": "short", "max_time": "15min"}, {"name": "long", "max_time": "2h"}]
    path = site({"gpus_per_node": 0, "cores_per_node": 4, "partition": partitions})
    chosen = [jobs(path, timeout=timeout)[0] for timeout in ("5min", "1h", "9h")]
    assert [(job.partition.name, job.minutes) for job in chosen] == [
        ("short", 6),
        ("long", 61),
        ("long", 120),
    ]
    path = site(
        {"gpus_per_node": 0, "cores_per_node": 1, "partition": {"name": "a", "max_nodes": 1}}
    )
    assert jobs(path, workers=2) == []


def test_extending_replaces_keys_merges_variables_and_keeps_paths_with_their_file(site, tmp_path):
    (tmp_path / "centre").mkdir()
    site({"extends": "puhti", "env": {"A": 1, "B": 2}, "data_dir": "sets"}, "centre/base.yaml")
    (tmp_path / "x.sif").touch()
    mine = describe_site(site({"extends": "centre/base.yaml", "env": {"B": 3}, "image": "x.sif"}))
    assert (mine.name, mine.env, mine.cores_per_node) == ("mine", {"A": "1", "B": "3"}, 40)
    assert (mine.data_dir, mine.python) == (str(tmp_path / "centre" / "sets"), None)
    assert "--gres=gpu:v100:1" in report_script(mine, Path("/s"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acount: p1", 'mine.yaml: unknown key "acount"; did you mean "account"'),
        ("extends: puhty", 'did you mean "puhti"'),
        ("extends: mine.yaml", "extends itself"),
        ("is_one_machine: true", 'unknown key "is_one_machine"'),
        ("time_limit: 30", "needs a unit"),
        ("memory_per_gpu: 80", "give it a unit"),
        ("account: a; rm -r x", "one word"),
        ("gpu_request: --gres=gpu:4", "{gpus}"),
        ("sbatch_options: [exclusive]", "not an option"),
        ("env: {A B: 1}", "not the name of a variable"),
        ("environments: {horovd: {python: p}}", 'did you mean "horovod"'),
        ("environments: {ddp: {pyton: p}}", 'did you mean "python"'),
        ("partition: [{name: a, max_node: 1}]", 'did you mean "max_nodes"'),
        ("conda: nowhere", "not a conda environment"),
        ("image: gone.sif", "does not exist"),
        ("sbatch_options: --clusters=other", "set SLURM_CLUSTERS instead"),
        ("core_binding: [a-b]", "not a range of cores"),
        ("setup:\n  - echo a: b", "put the line in quotes"),
    ],
)
def test_a_bad_site_file_names_its_fault(site, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        sites.read(site(text))


def test_what_a_site_lacks_is_said_before_anything_is_submitted(tmp_path, workload, monkeypatch):
    with pytest.raises(InputError, match="puhti needs an account"):
        plan_study(Study(**workload, site="puhti"), tmp_path)
    with pytest.raises(InputError, match="stage_data needs `scratch`"):
        plan_study(Study(**workload, stage_data=True))
    monkeypatch.setenv("SBATCH_ACCOUNT", "p2")
    assert describe_site("puhti").account == "p2"


@pytest.mark.slow
@pytest.mark.needs("slurm")
def test_declared_gpus_are_found_asked_for_and_seen_by_every_rank(jobs, tmp_path):
    (tmp_path / "jobs").mkdir()
    # This stands in for the worker. It runs printenv in place of each rank's Python.
    worker = tmp_path / snapshot.path()
    worker.parent.mkdir()
    worker.write_text(
        "import os, sys; os.execvp('srun', [*sys.argv[3:-1], 'printenv', 'CUDA_VISIBLE_DEVICES'])"
    )
    with lab_cluster("--gpus=2", "--cores=4"):
        (job,) = jobs("slurm", workers=4)
        assert (job.tasks[0].config.device, job.resources.nodes, job.minutes) == ("cuda", 2, 1440)
        (tmp_path / "job").write_text(job_script(job, tmp_path))
        ask("sbatch", "--wait", tmp_path / "job")
    assert next(tmp_path.glob("jobs/*.log")).read_text().split() == ["0,1"] * 4
