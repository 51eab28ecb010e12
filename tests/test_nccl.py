"""What a record says about NCCL: its transports and its version.

The lines are in the formats of NCCL's, RCCL's and the plug-ins' sources. Where no GPU is needed,
the NCCL that came with torch is the real one.
"""

import ctypes
import importlib.metadata
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import cuda_stand_in
import pytest
import torch
from helpers import ask, benchmark, write_study

from ddlbench.app.workflow import examine_site
from ddlbench.core import transports
from ddlbench.launch import doctor
from ddlbench.worker import nccl_log

INFO = "n1:7:9 [0] NCCL INFO "
WARNING = "\n[2026-01-05 10:00:00] n1:7:9 [0] misc/ibvwrap.cc:160 NCCL WARN Call to ibv failed\n"


@pytest.fixture
def variables(tmp_path, monkeypatch):
    """This process's environment, without the user's settings for NCCL."""
    environment = {name: it for name, it in os.environ.items() if not name.startswith("NCCL_")}
    monkeypatch.setattr(os, "environ", environment | {"HOME": str(tmp_path)})
    return os.environ


@pytest.fixture
def real_nccl():
    try:
        package = importlib.metadata.distribution(f"nvidia-nccl-cu{torch.version.cuda[:2]}")
    except (TypeError, importlib.metadata.PackageNotFoundError):
        pytest.skip("this torch did not bring NCCL as a package")
    return package.locate_file("nvidia/nccl/lib/libnccl.so.2"), package.version


@pytest.mark.parametrize(
    ("lines", "transport"),
    [
        (["Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read"], "P2P"),
        (["Channel 01 : 24[101c0] -> 31[a01d0] via P2P/IPC/read"], "P2P"),
        (["Channel 00/0 : 0[c1000] -> 1[c6000] via P2P/IPC comm 0x55d0 nRanks 08"], "P2P"),
        (["Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"], "SHM"),
        (["Channel 00 : 0[1a000] -> 1[1b000] via direct shared memory"], "SHM"),
        (["Channel 00/0 : 1[0] -> 0[0] [receive] via NET/Socket/0"], "NET/Socket"),
        (["Channel 04/1 : 3[3] -> 10[2] [send] via NET/IB/1(2)/GDRDMA/Shared"], "NET/IB"),
        (["Channel 06/0 : 6[6] -> 14[6] [send] via NET/IBext_v10/2/GDRDMA"], "NET/IBext_v10"),
        (
            [
                "NET/OFI Selected Provider is cxi (found 4 nics)",
                "Channel 03/0 : 7[7] -> 8[0] [send] via NET/AWS Libfabric/0/GDRDMA",
                "Channel 03/0 : 7[7] -> 6[6] via P2P/IPC",
            ],
            "P2P, NET/AWS Libfabric (cxi)",
        ),
        (
            [
                "NET/OFI Selected provider is tcp;ofi_rxm, fabric is 10.0.0.0/8 (found 1 nics)",
                "Channel 00/0 : 0[0] -> 1[0] [send] via NET/Libfabric/0",
            ],
            "NET/Libfabric (tcp)",
        ),
        (
            # The plug-in chose a provider, and then failed.
            [
                "NET/OFI Selected Provider is efa",
                "Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0",
            ],
            "NET/Socket",
        ),
        (
            [
                "CollNet 00/0 : 0 [send] via COLLNET/SHARP/0/GDRDMA",
                "NVLS comm 0x55d0 headRank 0 nHeads 8 buffSize 1048576",
            ],
            "NVLS, COLLNET/SHARP",
        ),
        (
            # NCCL starts a network even on one node, where it sends nothing through it.
            [
                "NET/Socket : Using [0]lo:127.0.0.1<0>",
                "Using network Socket",
                "NVLS multicast support is available on dev 0",
                "Channel 00/24 :    0   1",
            ],
            None,
        ),
    ],
)
def test_only_the_connections_that_were_made_count(tmp_path, lines, transport):
    (log := tmp_path / "log").write_text("".join(f"{INFO}{line}\n" for line in lines * 2))
    assert transports.joined(nccl_log.transports(log)) == transport


@pytest.mark.parametrize(
    ("users", "level", "subsystems", "keeps_info"),
    [
        ({}, "INFO", "INIT", False),
        # ALL has no effect at the user's level, and would log each collective at ours.
        ({"NCCL_DEBUG": "WARN", "NCCL_DEBUG_SUBSYS": "ALL"}, "INFO", "INIT", False),
        ({"NCCL_DEBUG": "VERSION", "NCCL_DEBUG_FILE": "ignored"}, "INFO", "INIT", False),
        ({"NCCL_DEBUG": "info"}, "info", None, True),
        ({"NCCL_DEBUG": "TRACE", "NCCL_DEBUG_SUBSYS": "COLL"}, "TRACE", "COLL,INIT", True),
        ({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "^init,COLL"}, "INFO", "^COLL", True),
    ],
)
def test_a_rank_log_gets_what_the_user_asked_for(
    tmp_path, variables, users, level, subsystems, keeps_info
):
    variables.update(users)
    (tmp_path / "rank0.log").write_text("earlier\n")
    # Rank 16 has no log of its own.
    for rank in (0, 16):
        file = nccl_log.start(tmp_path, rank, is_rccl=False)
        assert (variables["NCCL_DEBUG"], variables.get("NCCL_DEBUG_SUBSYS")) == (level, subsystems)
        file.write_text(f"{INFO}NCCL version 2.27.5+cuda12.9\n{INFO}Using network IB\n{WARNING}")
        for name in ("NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE"):
            variables.pop(name, None)
        variables.update(users)
    nccl_log.move_to_rank_logs(tmp_path)
    logs = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert logs.keys() == {"rank0.log", "launcher.log"}
    assert logs["rank0.log"].startswith("earlier\n") and logs["launcher.log"].startswith("16: ")
    for log in logs.values():
        assert "NCCL WARN Call to ibv failed" in log and "NCCL version 2.27.5" in log
        assert ("Using network IB" in log) == keeps_info


@pytest.mark.parametrize("source", ["environment", ".nccl.conf", ".rccl.conf"])
@pytest.mark.parametrize(
    ("level", "subsystems", "name", "is_read"),
    [
        ("INFO", "ALL", "%h.%p.100%%", True),
        ("INFO", "ALL", "shared by the ranks", False),
        ("INFO", "NET", "%h.%p", False),
        ("WARN", "INIT", "%h.%p", False),
    ],
)
def test_a_users_own_file_is_left_alone_and_read_only_if_it_has_the_whole_answer(
    tmp_path, variables, source, level, subsystems, name, is_read
):
    users = {"NCCL_DEBUG": level, "NCCL_DEBUG_SUBSYS": subsystems, "NCCL_DEBUG_FILE": name}
    if source == "environment":
        variables.update(users)
    else:
        (tmp_path / source).write_text("".join(f"{key}={it}\n" for key, it in users.items()))
    before = dict(variables)
    file = nccl_log.start(tmp_path, 0, is_rccl=source == ".rccl.conf")
    assert variables == before
    own_file = Path(f"{socket.gethostname().split('.')[0]}.{os.getpid()}.100%")
    assert file == (own_file if is_read else None)


def test_the_real_nccl_writes_where_it_is_told_and_its_warnings_are_found(
    tmp_path, variables, real_nccl
):
    (logs := tmp_path / "50% of %h").mkdir()
    nccl_log.start(logs, 3, is_rccl=False)
    # No machine has -1 devices, so this fails before it opens any socket.
    code = "import ctypes as c, sys; c.CDLL(sys.argv[1]).ncclCommInitAll(c.c_buffer(8), -1, None)"
    done = subprocess.run(
        [sys.executable, "-c", code, real_nccl[0]], env=variables, stdout=subprocess.PIPE
    )
    assert (done.returncode, done.stdout) == (0, b"")
    assert nccl_log.warnings(logs)[3]


def test_the_real_nccl_has_the_formats_that_are_read(real_nccl):
    formats = ["via P2P/", "via SHM/", "via NET/%s/%d", "via COLLNET/%s/%d", "NVLS comm %p"]
    for text in formats:
        assert subprocess.run(["grep", "-qF", text, real_nccl[0]]).returncode == 0, text


@pytest.mark.slow
def test_the_version_is_that_of_the_nccl_which_a_library_really_uses(tmp_path, real_nccl):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")

    def library(name, code, *links):
        command = ["cc", "-shared", "-fPIC", "-o", tmp_path / name, "-xc", "-", "-xnone"]
        command += ["-Wl,--no-as-needed", *links]
        subprocess.run(command, input=code, text=True, check=True)
        return tmp_path / name

    # Each of these loads torch, as Horovod does. Through that, torch's NCCL can be reached.
    to_torch = torch._C.__file__
    assert hasattr(ctypes.CDLL(to_torch), "ncclGetVersion")
    other = library("libnccl.so.9", "int ncclGetVersion(int *v) { *v = 21805; return 0; }")
    static = library("static.so", 'char banner[] = "NCCL version 2.20.3+cuda12.4";', to_torch)
    libraries = [static, library("other.so", "", other, to_torch), library("none.so", "", to_torch)]
    libraries.append(library("same.so", "", real_nccl[0], to_torch))
    # The answers depend on what a process has loaded already, so a new one is asked.
    code = (
        "import pathlib, sys; from ddlbench.worker.nccl_versions import of_library, of_torch; "
        "print(*(of_library(pathlib.Path(name)) for name in sys.argv[1:]), of_torch())"
    )
    versions = ask(sys.executable, "-c", code, *libraries).split()
    assert versions == ["2.20.3", "2.18.5", "None", real_nccl[1], real_nccl[1]]


#: The ranks' Python. As they connect, it logs what NCCL would, if NCCL's variables ask for that.
PYTHON = """#!{python}
import os, runpy, sys
import torch.distributed as dist

def init_and_log(*args, init=dist.init_process_group, **keys):
    if os.environ.get("NCCL_DEBUG") == "INFO":
        way = ["P2P/CUMEM", "NET/Socket/0"][keys["rank"]]
        with open(os.environ["NCCL_DEBUG_FILE"].replace("%%", "%"), "w") as log:
            log.write(f"{info}Channel 00/0 : 0[0] -> 1[1] via {{way}}\\n" + {warning!r})
    init(*args, **keys)

dist.init_process_group = init_and_log
sys.argv = sys.argv[1:]
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.needs("cuda_stand_in")
class TestOnTheStandInForCuda:
    @pytest.fixture
    def site(self, tmp_path, stand_in):
        python = tmp_path / "python"
        python.write_text(PYTHON.format(python=sys.executable, info=INFO, warning=WARNING))
        python.chmod(0o755)
        env = dict(cuda_stand_in.environment(stand_in, devices=2).items() - os.environ.items())
        keys = {"extends": "local", "gpus_per_node": 2, "python": str(python), "env": env}
        return write_study(tmp_path / "site.yaml", **keys)

    @pytest.mark.needs("horovod")
    def test_a_record_has_the_transports_of_all_ranks_and_its_frameworks_nccl(
        self, tmp_path, site, workload, real_nccl
    ):
        keys = workload | {"site": site, "device": "cuda", "workers": 2, "steps": 2}
        out = tmp_path / "100% out"
        runs = benchmark(out, **keys, implementations="ddp, horovod", verify=False)
        ddp, horovod = (out / "runs" / run["run_id"] for run in runs)
        result = json.loads((ddp / "result.json").read_text())
        assert result["transport"] == "P2P, NET/Socket", result["reason"]
        assert result["environment"]["nccl"] == real_nccl[1]
        assert "NCCL_DEBUG" not in json.dumps(result)
        assert list(ddp.glob("logs/*/nccl*")) == []
        for name in ("rank0.log", "ranks.log"):
            log = (ddp / "logs" / "attempt1" / name).read_text()
            assert "NCCL WARN" in log and "NCCL INFO" not in log
        # The installed Horovod was built for the CPU.
        result = json.loads((horovod / "result.json").read_text())
        assert (result["status"], result["environment"]["nccl"]) == ("unavailable", None)

    def test_the_doctor_reports_tcp_and_keeps_nccls_log(self, tmp_path, site):
        keys = {"extends": str(site), "environments": {"ddp": {"setup": ":"}}}
        plan = doctor.plan_for(str(write_study(tmp_path / "ddp.yaml", **keys)), str(tmp_path))
        # The other task would spend its time on importing every framework.
        del plan.tasks[0]
        (fault,) = (check for check in examine_site(plan, tmp_path / "out") if not check.is_ok)
        assert fault.finding == "P2P, NET/Socket, which is TCP, within one node"
        assert "NCCL INFO" in next(tmp_path.glob("out/*/*/logs/*/rank0.log")).read_text()
