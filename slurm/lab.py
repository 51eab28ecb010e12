"""A private, real Slurm cluster on this machine's loopback, for tests and for trying Slurm out.

    python slurm/lab.py start DIR [--nodes 2] [--cores 2]
    python slurm/lab.py stop DIR
    python slurm/lab.py run DIR -- COMMAND ...      start, run the command, stop

It needs Slurm and munge installed, but not root, and it writes only inside DIR. To use it, set
SLURM_CONF to DIR/slurm.conf. DIR/site.yaml is a ddlbench site that queues one job at a time,
because the nodes share this machine's cores.
"""

import argparse
import contextlib
import getpass
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sinfo", "squeue", "scancel")
CONFIGURATION = """\
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/state/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state/controller
SlurmctldPidFile={folder}/state/slurmctld.pid
SlurmctldLogFile={folder}/state/slurmctld.log
SlurmdSpoolDir={folder}/state/%n
SlurmdPidFile={folder}/state/%n.pid
SlurmdLogFile={folder}/state/%n.log
TmpFS={folder}/state
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
KillWait=5
{nodes}
PartitionName=lab Nodes=ALL Default=YES MaxTime=1-0 State=UP
"""


class LabError(Exception):
    pass


def environment(folder: Path) -> dict[str, str]:
    """For commands that should talk to this cluster and to no other."""
    own = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SBATCH_"))}
    return own | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}


def missing_programs() -> list[str]:
    return [program for program in PROGRAMS if not shutil.which(program, path=PATH)]


def start(folder: Path, nodes: int, cores: int) -> None:
    if missing := missing_programs():
        raise LabError(f"{missing[0]} is not installed; on Debian: apt install slurm-wlm munge")
    # slurm.conf has no quoting, and the sockets under this folder need paths of under 108 bytes.
    if not re.fullmatch(r"[\w./+@-]{1,70}", str(folder)):
        raise LabError(f"{folder} is too long or has unusual characters; try /tmp/ddlbench-lab")
    if folder.exists() and any(folder.iterdir()) and not _is_lab(folder):
        raise LabError(f"{folder} holds something else; name a new folder")
    if _daemons(folder):
        raise LabError(f"a cluster is already running in {folder}")
    state = folder / "state"
    shutil.rmtree(state, ignore_errors=True)
    state.mkdir(parents=True, mode=0o700)
    names = [f"lab{number}" for number in range(1, nodes + 1)]
    port, *ports = _free_ports(nodes + 1)
    lines = [
        f"NodeName={name} NodeHostname={name} NodeAddr=127.0.0.1 Port={own} CPUs={cores}"
        for name, own in zip(names, ports, strict=True)
    ]
    values = {"folder": folder, "port": port, "user": getpass.getuser(), "nodes": "\n".join(lines)}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**values))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "site.yaml").write_text("name: lab\nmax_jobs: 1\n")
    (state / "munge.key").touch(mode=0o600)
    (state / "munge.key").write_bytes(os.urandom(128))

    def daemon(*command: str) -> None:
        with (state / "daemons.log").open("a") as log:
            subprocess.Popen(
                command,
                env=environment(folder),
                cwd=state,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    files = [f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    conf = ["-D", "-f", str(folder / "slurm.conf")]
    daemon("munged", "--foreground", "--force", f"--socket={state}/munge.socket", *files)
    is_up = _wait((state / "munge.socket").exists, 10)
    daemon("slurmctld", *conf)
    for name in names:
        daemon("slurmd", "-N", name, *conf)
    idle = ("sinfo", "--noheader", "--Node", "--format=%t")
    if not (is_up and _wait(lambda: _ask(folder, *idle).split() == ["idle"] * nodes, 30)):
        _end_daemons(folder)
        raise LabError(f"the cluster did not come up; see {state}/daemons.log")


def stop(folder: Path) -> None:
    if not _is_lab(folder):
        raise LabError(f"{folder} is not a lab cluster's folder")
    if _daemons(folder):
        _ask(folder, "scancel", "--partition=lab")
        _wait(lambda: not _ask(folder, "squeue", "--noheader"), 20)
        _end_daemons(folder)


def _is_lab(folder: Path) -> bool:
    conf = folder / "slurm.conf"
    return conf.exists() and f"StateSaveLocation={folder}/state/controller" in conf.read_text()


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def _ask(folder: Path, *command: str) -> str:
    env = environment(folder)
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False).stdout


def _wait(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return done


def _daemons(folder: Path) -> list[int]:
    """Those of the pid files that still belong to this cluster: a pid can be reused."""
    pids = []
    for file in folder.glob("state/*.pid"):
        with contextlib.suppress(OSError, ValueError):
            pid = int(file.read_text())
            if f"{folder}/".encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                pids.append(pid)
    return pids


def _end_daemons(folder: Path) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in _daemons(folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        _wait(lambda: not _daemons(folder), 10)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["start", "stop", "run"])
    parser.add_argument("folder", metavar="DIR", type=lambda name: Path(name).resolve())
    parser.add_argument("--nodes", type=int, choices=[2, 3, 4], default=2)
    parser.add_argument("--cores", type=int, default=2, help="declared for each node")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, command = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if (args.action == "run") != bool(command):
        parser.error("run, and only run, takes a command after --")
    try:
        if args.action == "stop":
            stop(args.folder)
            return 0
        start(args.folder, args.nodes, args.cores)
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return 2
    if args.action == "start":
        print(f"export SLURM_CONF={args.folder}/slurm.conf")
        return 0
    # Ctrl-C reaches the command too; it must finish tidying up before its cluster goes.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        child = subprocess.Popen(command, env=environment(args.folder))
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        return child.wait()
    finally:
        stop(args.folder)


if __name__ == "__main__":
    sys.exit(main())
