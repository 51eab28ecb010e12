"""A private, real Slurm cluster on this machine, for tests and for trying Slurm out.

    python slurm/lab.py start DIR [OPTIONS]         prints the lines that make a shell use it
    python slurm/lab.py stop DIR
    python slurm/lab.py run DIR [OPTIONS] -- COMMAND ...      start, run the command, stop

It needs Slurm and munge installed, and it writes only inside DIR. By default it is on loopback and
needs no root. DIR/site.yaml is a ddlbench site that runs one job at a time, because the nodes share
this machine's cores.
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
from dataclasses import dataclass, field
from pathlib import Path

import labdb
import labnet

# Another lab's commands are left out, because they would talk to that lab.
_FOLDERS = [entry for entry in os.get_exec_path() if not Path(entry, "../state/munge.key").exists()]
PATH = os.pathsep.join([*_FOLDERS, "/usr/sbin", "/usr/local/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sinfo", "squeue", "scancel")
CONFIGURATION = """\
ClusterName=lab
SlurmctldHost=localhost({address})
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/state/munge.socket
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
ReturnToService=1
{more}
PartitionName=lab Nodes=ALL Default=YES MaxTime=1-0 State=UP
"""


class LabError(Exception):
    pass


@dataclass
class Options:
    nodes: int = 2
    cores: int = 2
    gpus: int = 0
    namespaces: bool = False
    rate: str | None = None
    accounting: bool = False
    conf: list[str] = field(default_factory=list)


def environment(folder: Path) -> dict[str, str]:
    """For commands that should talk to this cluster and to no other."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SBATCH_"))}
    return inherited | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder}/bin:{PATH}"}


def start(folder: Path, options: Options) -> None:
    _check(folder, options)
    state = folder / "state"
    names = [f"lab{number + 1}" for number in range(options.nodes)]
    for earlier in (state, folder / "bin"):
        shutil.rmtree(earlier, ignore_errors=True)
    state.mkdir(parents=True, mode=0o700)
    _configure(folder, options, names)
    try:
        if options.namespaces:
            labnet.build(folder, names, options.rate, PATH)
            clients = {name: shutil.which(name, path=PATH) for name in labnet.CLIENTS}
            labnet.write_clients(folder, {name: path for name, path in clients.items() if path})
        _start_daemons(folder, options, names)
    except BaseException as error:
        _end_daemons(folder)
        if isinstance(error, subprocess.CalledProcessError):
            raise LabError(f"setting the cluster up failed: {error.stderr.strip()}") from None
        raise


def _check(folder: Path, options: Options) -> None:
    needed = list(PROGRAMS)
    packages = "slurm-wlm munge"
    if options.namespaces:
        needed += labnet.PROGRAMS
        packages += " iproute2"
    if options.accounting:
        needed += labdb.PROGRAMS
        packages += " slurmdbd mariadb-server"
    if missing := [program for program in needed if not shutil.which(program, path=PATH)]:
        raise LabError(f"{missing[0]} is not installed; on Debian: apt install {packages}")
    if (options.rate or options.accounting) and not options.namespaces:
        raise LabError("--rate and --accounting need --namespaces")
    if options.namespaces and os.geteuid():
        raise LabError("--namespaces needs root")
    if options.rate and not re.fullmatch(r"[1-9]\d*[kmg]bit", options.rate):
        raise LabError(f'--rate takes a form such as 200mbit or 1gbit, not "{options.rate}"')
    # slurm.conf has no quoting, and the sockets under this folder need paths of under 108 bytes.
    if not re.fullmatch(r"[\w./+@-]{1,70}", str(folder)):
        raise LabError(f"{folder} is too long or has unusual characters; try /tmp/ddlbench-lab")
    if folder.exists() and any(folder.iterdir()) and not _is_lab(folder):
        raise LabError(f"{folder} holds something else; name a new folder")
    if _daemons(folder):
        raise LabError(f"a cluster is already running in {folder}")


def _configure(folder: Path, options: Options, names: list[str]) -> None:
    state = folder / "state"
    port, *ports = _free_ports(options.nodes + 1)
    hub, *addresses = (
        labnet.address(number) if options.namespaces else "127.0.0.1"
        for number in range(options.nodes + 1)
    )
    hardware = f"CPUs={options.cores} RealMemory=64000"
    if options.gpus:
        hardware += f" Gres=gpu:{options.gpus}"
    lines = [
        f"NodeName={name} NodeHostname={name} NodeAddr={address} Port={node_port} {hardware}"
        for name, address, node_port in zip(names, addresses, ports, strict=True)
    ]
    if not options.namespaces:
        lines.append("CommunicationParameters=NoCtldInAddrAny,NoInAddrAny")
    if options.accounting:
        lines.append(labdb.SLURM_CONF.format(address=hub, folder=folder))
    devices = [state / f"gpu{index}" for index in range(options.gpus)]
    for device in devices:  # Slurm hands out only what it takes for a device
        device.symlink_to("/dev/null")
    if devices:
        lines.append("GresTypes=gpu")
    lines += options.conf
    values = {"folder": folder, "address": hub, "port": port, "user": getpass.getuser()}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**values, more="\n".join(lines)))
    (folder / "gres.conf").write_text("".join(f"Name=gpu File={device}\n" for device in devices))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    name = "-".join(filter(None, ["lab", options.rate]))
    (folder / "site.yaml").write_text(f"name: {name}\none_at_a_time: true\n")
    (state / "munge.key").touch(mode=0o600)
    (state / "munge.key").write_bytes(os.urandom(128))


def _start_daemons(folder: Path, options: Options, names: list[str]) -> None:
    state = folder / "state"

    def daemon(*command: str, on: str = labnet.HUB) -> subprocess.Popen:
        with (state / "daemons.log").open("a") as log:
            return subprocess.Popen(
                [*(labnet.inside(folder, on) if options.namespaces else []), *command],
                env=environment(folder),
                cwd=state,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def expect(is_up: Callable[[], bool]) -> None:
        if not _wait(is_up, 30):
            raise LabError(f"the cluster did not come up; see {state}/daemons.log")

    files = [f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    daemon("munged", "--foreground", "--force", f"--socket={state}/munge.socket", *files)
    expect((state / "munge.socket").exists)
    if options.accounting:
        make, serve, slurmdbd = labdb.commands(folder)
        daemon(*make).wait()
        daemon(*serve)
        expect((state / "db.socket").exists)
        daemon(*slurmdbd)
        expect(lambda: "normal" in _ask(folder, "sacctmgr", "show", "qos"))
        _ask(folder, "sacctmgr", "--immediate", "add", "cluster", "lab")
    conf = ["-D", "-f", str(folder / "slurm.conf")]
    daemon("slurmctld", *conf)
    for name in names:
        daemon("slurmd", "-N", name, *conf, on=name)
    idle = ("sinfo", "--noheader", "--Node", "--format=%t")
    expect(lambda: _ask(folder, *idle).split() == ["idle"] * options.nodes)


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
    for file in Path("/proc").glob("[0-9]*/comm"):  # helpers, and the steps of a node that was lost
        with contextlib.suppress(OSError):
            is_ours = (file.parent / "cwd").readlink() == folder / "state"
            if is_ours and file.read_text().startswith("slurm"):
                pids.append(int(file.parent.name))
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
    parser.add_argument("--gpus", type=int, default=0, help="declared only, to try scheduling")
    parser.add_argument("--namespaces", action="store_true", help="a network of its own; as root")
    parser.add_argument("--rate", type=str.lower, help="of each node's link, as in 200mbit")
    parser.add_argument("--accounting", action="store_true", help="with slurmdbd and MariaDB")
    parser.add_argument("--conf", action="append", default=[], help="one more line of slurm.conf")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    command = sys.argv[split + 1 :]
    if (args.action == "run") != bool(command):
        parser.error("run, and only run, takes a command after --")
    try:
        if args.action == "stop":
            stop(args.folder)
            return 0
        start(args.folder, Options(**{k: vars(args)[k] for k in Options.__annotations__}))
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return 2
    if args.action == "start":
        print(f"export SLURM_CONF={args.folder}/slurm.conf")
        if args.namespaces:
            print(f'export PATH={args.folder}/bin:"$PATH"')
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
