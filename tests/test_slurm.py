"""Real sbatch and srun, on the lab cluster."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from helpers import benchmark, ddlbench, processes_in, wait_for, write_workload

from ddlbench import InputError, Study
from ddlbench.launch import slurm
from ddlbench.launch.execution import to_do
from ddlbench.launch.jobs import group
from ddlbench.study.plan import make_plan


def real(test):
    return pytest.mark.slow(pytest.mark.needs("slurm")(pytest.mark.usefixtures("lab")(test)))


@pytest.fixture
def keys(tmp_path):
    own = {
        "site": "slurm",
        "implementations": "ddp",
        "workers": 2,
        "workers_per_node": 1,
        "steps": 5,
    }
    return write_workload(tmp_path, "faulty") | own


def ask(*command):
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(scope="module")
def spread(lab, tmp_path_factory, workload):
    out = tmp_path_factory.mktemp("spread") / '50% of $HOME\'s "study" %j'
    keys = {"implementations": "pytorch, ddp, horovod, gpipe, pipedream", "workers": 2, "epochs": 2}
    with pytest.MonkeyPatch.context() as patch:  # as if submitted from inside another job
        patch.setenv("SLURM_NTASKS", "7")
        patch.setenv("SLURM_PROCID", "5")
        runs = benchmark(
            out, **workload, **keys, site="slurm", workers_per_node=1, save_weights=True
        )
    return {run["implementation"]: (run, out / "runs" / run["run_id"]) for run in runs}


@real
@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("ddp", 2),
        pytest.param("horovod", 2, marks=pytest.mark.needs("horovod")),
        ("pipedream", 2),
        ("gpipe", 1),
    ],
)
def test_a_job_across_nodes(spread, name, nodes):
    run, task = spread[name]
    assert (run["status"], run["nodes"], run["verified"]) == ("ok", nodes, True), run["reason"]
    assert len(json.loads((task / "result.json").read_text())["hosts"]) == nodes
    assert (
        ask("squeue", "-h", "-t", "all", "-j", run["job_id"], "-o", "%D %T") == f"{nodes} COMPLETED"
    )
    assert len(list(task.parents[1].glob(f"jobs/{name}-*.log"))) == 1
    if name != "pipedream":
        found, baseline = (torch.load(t / "weights.pt") for t in (task, spread["pytorch"][1]))
        torch.testing.assert_close(found, baseline, atol=1e-5, rtol=0)


@real
def test_the_profile_measures_the_link_between_nodes(spread):
    (links,) = spread["pipedream"][1].parents[1].glob("profiles/*/links.json")
    assert json.loads(links.read_text())["between"]["latency_seconds"] > 0


@real
def test_a_replicated_stage_on_unevenly_filled_nodes(tmp_path, keys):
    keys |= {"implementations": "pipedream", "workers": 3, "workers_per_node": 2}
    (run,) = benchmark(tmp_path / "out", **keys, layout="1-2", cuts=2)
    assert (run["status"], run["nodes"], run["verified"]) == ("ok", 2, True), run["reason"]
    assert run["oversubscribed"] == (len(psutil.Process().cpu_affinity()) < 3)


@real
def test_a_killed_rank_is_named_and_the_script_can_be_submitted_again(tmp_path, keys):
    (tmp_path / "FAULT").write_text("os.kill(os.getpid(), 9)")
    (run,) = benchmark(tmp_path / "out", **keys, timeout=100)
    assert (run["status"], run["reason"]) == ("failed", "rank 1 ended: Killed")
    assert processes_in(tmp_path / "out") == []
    (tmp_path / "FAULT").unlink()
    ask("sbatch", next(tmp_path.glob("out/jobs/*.sbatch")))
    wait_for(lambda: not ask("squeue", "-h"))
    assert ddlbench("status", tmp_path / "out").stdout == "1 run: 1 ok\n"


@real
@pytest.mark.parametrize("how", ["scancel", "ddlbench cancel"])
def test_a_cancelled_job(tmp_path, keys, how):
    (tmp_path / "FAULT").write_text("time.sleep(100)")
    with ThreadPoolExecutor() as pool:
        driver = pool.submit(benchmark, tmp_path / "out", **keys)
        wait_for((tmp_path / "FAULT.time").exists)
        assert "RUNNING" in ddlbench("status", tmp_path / "out").stdout
        ask("scancel", ask("squeue", "-h", "-o", "%i")) if how == "scancel" else ddlbench(
            "cancel", tmp_path / "out"
        )
    assert [run["status"] for run in driver.result()] == ["cancelled"]
    assert processes_in(tmp_path / "out") == []


@real
@pytest.mark.parametrize(
    ("site", "reason"),
    [
        ("time_limit: 3 days", "can never start: PENDING (PartitionTimeLimit)"),
        ("sbatch_options: --constraint=none", "sbatch refused"),
    ],
)
def test_a_job_that_can_never_start(tmp_path, keys, site, reason):
    (tmp_path / "site.yaml").write_text(site)
    (run,) = benchmark(tmp_path / "out", **keys | {"site": tmp_path / "site.yaml"})
    assert run["status"] == "failed" and reason in run["reason"]
    assert ask("squeue", "-h") == ""


@real
def test_planning_knows_the_cluster(tmp_path, keys):
    plan = make_plan(Study(**keys | {"implementations": "ddp, gpipe", "workers": 4}))
    nodes, cores = plan.unsupported.values()
    assert "needs 4 nodes, and slurm has 3" in nodes and "cannot leave a node" in cores
    (tmp_path / "site.yaml").write_text("partition: gpu")
    with pytest.raises(InputError, match='no partition "gpu"; name one of lab'):
        make_plan(Study(**keys | {"site": tmp_path / "site.yaml"}))


@real
def test_a_job_that_slurm_has_forgotten_counts_as_ended():
    (state,) = slurm.Slurm().states([{"job_id": "99999", "token": "gone"}])
    assert state.ended == "failed"


@real
def test_the_lab_listens_on_loopback_only(lab):
    daemons = [psutil.Process(int(file.read_text())) for file in lab.glob("state/*.pid")]
    assert len(daemons) == 5
    assert {c.laddr.ip for d in daemons for c in d.net_connections() if c.status == "LISTEN"} == {
        "127.0.0.1"
    }


@pytest.mark.parametrize(
    ("name", "ended"),
    [
        ("CANCELLED by 123", "cancelled"),
        ("TIMEOUT", "timeout"),
        ("COMPLETING", None),
        ("NEW_IN_2030", None),
    ],
)
def test_slurms_states(name, ended):
    assert slurm.state("1", name).ended == ended


def test_jobs_for_a_gpu_cluster(tmp_path, workload):
    (tmp_path / "big.yaml").write_text("{account: p1, gpus_per_node: 4, cores_per_node: 72}")
    keys = {
        "implementations": "ddp, gpipe",
        "workers": [4, 8],
        "lr": [1, 2],
        "repeats": 3,
        "cuts": [1, 2, 3],
    }
    plan = make_plan(Study(**workload | keys | {"device": "auto", "site": tmp_path / "big.yaml"}))
    jobs = group(to_do(plan, None), seed=0)
    assert [(len(job.specs), job.specs[0].repeat) for job in jobs] == [
        (2, n // 3) for n in range(9)
    ]
    assert len({tuple(job.name.split("-r")[0] for job in jobs[n : n + 3]) for n in (0, 3, 6)}) > 1
    scripts = {
        job.name.split("-r")[0]: job.script(plan.site, Path("/s"), "w").split() for job in jobs
    }
    shared = {"--gpus-per-node=4", "--account=p1"}
    assert shared | {"--nodes=2", "--ntasks=8", "--cpus-per-task=8"} <= set(scripts["ddp-w8"])
    assert shared | {"--nodes=1", "--ntasks=1", "--cpus-per-task=32"} <= set(scripts["gpipe-w4"])
