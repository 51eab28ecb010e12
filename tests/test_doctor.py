"""The doctor's judgement of links and GPUs that the lab cluster cannot have."""

import sys

import pytest
import torch
from helpers import forked_ranks, write_study

from ddlbench import InputError
from ddlbench.app.workflow import examine_site
from ddlbench.core import records
from ddlbench.launch import doctor
from ddlbench.worker import bandwidth, checkup


def link(backend, all_reduce, tcp, nominal):
    """The rates are given in Gbit/s. Gloo is on eth0."""
    return {
        "backend": backend,
        "all_reduce_rate": all_reduce * 1.25e8,
        "in_use": ["eth0"],
        "tcp_rates": {name: rate * 1.25e8 for name, rate in tcp.items()},
        "nominal_rates": {name: rate * 1.25e8 for name, rate in nominal.items()},
    }


@pytest.mark.parametrize(
    ("findings", "advice"),
    [
        (link("gloo", 0.9, {"eth0": 0.94, "ib0": 18}, {}), "`interface: ib0`"),
        (link("gloo", 9, {"eth0": 9.4, "eth1": 11}, {}), None),
        # One TCP stream fills neither of these, so only the stated rates tell them apart.
        (link("gloo", 9, {"eth0": 14, "ib0": 18}, {"eth0": 25, "ib0": 200}), "`interface: ib0`"),
        (link("gloo", 9, {"eth0": 14, "ib0": 5}, {"eth0": 25, "ib0": 200}), None),
        # Gloo cannot use an RDMA port that has no address.
        (link("gloo", 9, {"eth0": 9.4}, {"eth0": 10, "mlx5_0": 200}), None),
        (link("gloo", 9, {}, {}), None),
        (link("nccl", 9, {"eth0": 9.4}, {"mlx5_0": 200}), "not to use mlx5_0, which carries 200"),
        (link("nccl", 170, {"eth0": 0.94, "ib0": 18}, {"mlx5_0": 200}), None),
        (link("nccl", 9, {}, {}), None),
    ],
)
def test_a_faster_interface_gives_a_warning(findings, advice):
    check = doctor.link_check(findings)
    assert check.is_optional and check.is_ok == (advice is None)
    assert advice is None or advice in check.fix


def test_stated_rates_are_those_of_real_and_active_hardware(tmp_path, monkeypatch):
    files = {
        "net/eth0/speed": "25000",
        "net/eth0/device": "",
        "net/eth1/speed": "-1",
        "net/eth1/device": "",
        "net/veth0/speed": "10000",
        "cxi/cxi0/device": "",
        "infiniband/mlx5_0/ports/1/rate": "200 Gb/sec (4X HDR)",
        "infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
        "infiniband/mlx5_1/ports/1/rate": "400 Gb/sec (4X NDR)",
        "infiniband/mlx5_1/ports/1/state": "1: DOWN",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(bandwidth, "SYSTEM_DEVICES", tmp_path)
    assert bandwidth.nominal_rates(["eth0", "eth1", "veth0"]) == {"eth0": 3.125e9, "mlx5_0": 25e9}
    assert checkup.rdma_adapters() == ["cxi0", "mlx5_0"]


def checks_on_gpus(tmp_path, outcome, nodes=2, **findings):
    """By subject, for a doctor's task that has left these records on a site with GPUs."""
    keys = {"nodes": nodes, "gpus_per_node": 4, "cores_per_node": 4}
    plan = doctor.plan_for(str(write_study(tmp_path / "site.yaml", **keys)), str(tmp_path))
    (task,) = plan.tasks
    result = {"status": "ok", "job_id": "7", "all_reduce": "nccl", "variables": {}} | outcome
    records.write(tmp_path / task.path / "result.json", result)
    findings = {
        "host": "n1",
        "python": "python",
        "torch": "2.9.1",
        "torchvision": "0.24.1",
        "built_for_gpus": True,
        "rocm": None,
        "gpus": ["GPU"],
        "rdma_adapters": [],
        "missing": {},
        "data": True,
        "scratch": None,
        **findings,
    }
    records.write(tmp_path / task.path / "logs" / "attempt1" / "findings0.json", findings)
    return {check.subject: check for check in doctor.checks(plan, tmp_path)}


@pytest.mark.parametrize(
    ("transport", "nodes", "adapters", "variables", "result", "words"),
    [
        ("NET/IB", 2, ["mlx5_0"], {}, "ok", "NET/IB"),
        ("NET/IBext_v8", 2, ["mlx5_0"], {}, "ok", "NET/IBext_v8"),
        ("NET/AWS Libfabric (cxi)", 2, ["cxi0"], {}, "ok", "(cxi)"),
        ("NET/FastSocket", 2, [], {}, "ok", "NET/FastSocket"),
        ("SHM", 1, ["mlx5_0"], {}, "ok", "SHM"),
        ("NET/Socket", 2, ["mlx5_0"], {}, "FAILED", "libibverbs"),
        ("NET/Socket", 2, ["mlx5_0"], {"NCCL_IB_DISABLE": "1"}, "FAILED", "unset NCCL_IB_DISABLE"),
        ("NET/Socket", 2, ["cxi0"], {}, "FAILED", "Libfabric plug-in"),
        ("NET/Libfabric (tcp)", 2, ["cxi0"], {}, "FAILED", "FI_PROVIDER"),
        ("NET/Socket", 1, [], {}, "FAILED", "/dev/shm"),
        ("NET/Socket", 2, [], {}, "warning", "only Ethernet"),
        ("NET/Socket", 2, ["mlx5_0"], {"NCCL_NET": "Socket"}, "ok", "as NCCL_NET asks"),
        (None, 2, ["mlx5_0"], {}, "warning", "NCCL_DEBUG_FILE"),
    ],
)
def test_tcp_fails_where_there_is_a_faster_way_and_is_never_passed_silently(
    tmp_path, transport, nodes, adapters, variables, result, words
):
    outcome = {"transport": transport, "variables": variables}
    check = checks_on_gpus(tmp_path, outcome, nodes, rdma_adapters=adapters)["transport"]
    assert ("ok" if check.is_ok else "warning" if check.is_optional else "FAILED") == result
    assert words in f"{check.finding} {check.fix}"


@pytest.mark.parametrize(("rocm", "is_build_advised"), [(None, True), ("6.4.43482", False)])
def test_building_horovod_is_not_advised_on_rocm(tmp_path, rocm, is_build_advised):
    check = checks_on_gpus(tmp_path, {}, rocm=rocm, missing={"horovod": "absent"})["horovod"]
    assert not check.is_ok and ("build_horovod.py --nccl" in check.fix) == is_build_advised


@pytest.mark.parametrize(
    "is_installed", [False, pytest.param(True, marks=pytest.mark.needs("horovod"))]
)
@pytest.mark.parametrize("rocm", [None, "6.4.43482"])
def test_the_reason_for_a_missing_horovod_names_rocm(tmp_path, monkeypatch, is_installed, rocm):
    """A run gets its reason from the same two calls. The installed Horovod is for the CPU."""
    if not is_installed:
        for name in list(sys.modules):
            if name.startswith(("horovod", "ddlbench.implementations.horovod")):
                monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr("ddlbench.implementations.horovod", raising=False)
        monkeypatch.setattr(sys, "path", [it for it in sys.path if "site-packages" not in it])
    keys = {"gpus_per_node": 4, "cores_per_node": 4, "environments": {"horovod": {"setup": ":"}}}
    plan = doctor.plan_for(str(write_study(tmp_path / "site.yaml", **keys)), None)
    monkeypatch.setattr(torch.version, "hip", rocm)
    reason = checkup._missing_implementations(plan.tasks[-1])["horovod"]
    assert ("is not installed" in reason) != is_installed
    assert ("cannot be built for GPUs with ROCm 6 or later" in reason) == bool(rocm)


def test_a_shipped_image_that_is_missing_is_named_before_any_job(tmp_path):
    site = write_study(tmp_path / "site.yaml", extends="lumi", account="p1")
    with pytest.raises(InputError, match=r"image: /appl/local/laifs/containers/.* does not exist"):
        doctor.plan_for(str(site), None)


@pytest.mark.slow
def test_a_success_needs_no_rank_logs(tmp_path):
    site = write_study(tmp_path / "site.yaml", extends="local", gpus_per_node=0, as_of="2026-08")
    plan = doctor.plan_for(str(site), str(tmp_path))
    with forked_ranks():
        checks = examine_site(plan, tmp_path / "out")
    assert checks[0].finding == "its facts are as of 2026-08"
    assert checks[-1].subject == "all-reduce on one node" and checks[-1].is_ok
    logs = list(tmp_path.glob("out/*/*/logs/attempt1/rank*.log"))
    assert logs
    for log in logs:
        log.unlink()
    assert doctor.checks(plan, tmp_path / "out") == checks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "subject", "finding"),
    [
        ('[ "$DDLBENCH_RANK" = 1 ] && exit 3', "ranks", "rank 1 exited with status 3"),
        ('export PYTHONPATH="${0%/*}"', "python", "libcudart.so is missing"),
    ],
)
def test_the_doctor_names_the_step_that_failed(tmp_path, prelude, subject, finding):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n{prelude}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    keys = {"extends": "local", "gpus_per_node": 0, "cores_per_node": 2, "python": str(python)}
    plan = doctor.plan_for(str(write_study(tmp_path / "site.yaml", **keys)), str(tmp_path))
    (fault,) = (check for check in examine_site(plan, tmp_path / "out") if not check.is_ok)
    assert fault.subject == subject and finding in fault.finding


@pytest.mark.parametrize("gpus", [0, 4])
def test_tensorrt_is_looked_for_only_where_there_are_gpus(tmp_path, gpus):
    site = write_study(tmp_path / "site.yaml", nodes=2, cores_per_node=8, gpus_per_node=gpus)
    (task,) = doctor.plan_for(str(site), None).tasks
    assert "onnxruntime" in task.implementations
    assert ("tensorrt" in task.implementations) == bool(gpus)
