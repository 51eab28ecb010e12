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
TmpFS={folder}/state/%n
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
"""
#: These variables would redirect Slurm's commands, or hide some jobs from them.
_SLURM_PREFIXES = ("SLURM_", "SBATCH_", "SINFO_", "SQUEUE_", "SCANCEL_", "SCONTROL_")


class LabError(Exception):
    pass


@dataclass
class Options:
    nodes: int = 2
    #: These two hold one number for all nodes, or one for each.
    cores: list[int] = field(default_factory=lambda: [2])
    gpus: list[int] = field(default_factory=lambda: [0])
    threads_per_core: int = 1
    gpu_type: str | None = None
    memory: int = 64000
    namespaces: bool = False
    rate: str | None = None
    second_link: str | None = None
    accounting: bool = False
    mpi: bool = False
    conf: list[str] = field(default_factory=list)


def environment(folder: Path) -> dict[str, str]:
    """For commands that should talk to this cluster and to no other."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_SLURM_PREFIXES)}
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
            rates = [options.rate, options.second_link] if options.second_link else [options.rate]
            labnet.build(folder, names, rates, PATH)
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
    if (options.rate or options.second_link or options.accounting) and not options.namespaces:
        raise LabError("--rate, --second-link and --accounting need --namespaces")
    if options.namespaces and os.geteuid():
        raise LabError("--namespaces needs root")
    for flag, rate in (("--rate", options.rate), ("--second-link", options.second_link)):
        if rate and not re.fullmatch(r"[1-9]\d*[kmg]bit", rate):
            raise LabError(f'{flag} takes a form such as 200mbit or 1gbit, not "{rate}"')
    for flag, numbers in (("--cores", options.cores), ("--gpus", options.gpus)):
        if len(numbers) not in (1, options.nodes):
            raise LabError(f"{flag} takes one number, or one for each of the {options.nodes} nodes")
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
    devices = [state / f"gpu{index}" for index in range(max(options.gpus))]
    for device in devices:  # Slurm hands out only what it takes for a device
        device.symlink_to("/dev/null")
    gpu_type = f" Type={options.gpu_type}" if options.gpu_type else ""
    lines = []
    gres_lines = []
    for index, name in enumerate(names):
        cores = options.cores[index % len(options.cores)]
        gpus = options.gpus[index % len(options.gpus)]
        place = f"NodeHostname={name} NodeAddr={addresses[index]} Port={ports[index]}"
        lines.append(f"NodeName={name} {place} {_hardware(options, cores, gpus)}")
        gres_lines += [f"NodeName={name} Name=gpu{gpu_type} File={it}\n" for it in devices[:gpus]]
    if not options.namespaces:
        lines.append("CommunicationParameters=NoCtldInAddrAny,NoInAddrAny")
    if options.accounting:
        lines.append(labdb.SLURM_CONF.format(address=hub, folder=folder))
    if devices:
        lines.append("GresTypes=gpu")
    lines += _with_lab_partition(options.conf)
    values = {"folder": folder, "address": hub, "port": port, "user": getpass.getuser()}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**values, more="\n".join(lines)))
    (folder / "gres.conf").write_text("".join(gres_lines))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    name = "-".join(filter(None, ["lab", options.rate]))
    site = f"name: {name}\none_at_a_time: true\n"
    if options.mpi:
        site += "srun_options: --mpi=pmix\n"
    (folder / "site.yaml").write_text(site)
    (state / "munge.key").touch(mode=0o600)
    (state / "munge.key").write_bytes(os.urandom(128))


def _hardware(options: Options, cores: int, gpus: int) -> str:
    threads = options.threads_per_core
    hardware = f"CPUs={cores * threads} RealMemory={options.memory}"
    if threads > 1:
        hardware += f" Sockets=1 CoresPerSocket={cores} ThreadsPerCore={threads}"
    if gpus:
        hardware += (
            f" Gres=gpu:{options.gpu_type}:{gpus}" if options.gpu_type else f" Gres=gpu:{gpus}"
        )
    return hardware


def _with_lab_partition(conf: list[str]) -> list[str]:
    """The lines may define the partition `lab` themselves, or make another one the default."""
    text = "\n".join(conf)
    if re.search(r"(?i:PartitionName)=lab(\s|$)", text):
        return conf
    default = "NO" if re.search(r"(?i)\sDefault=YES", text) else "YES"
    return [*conf, f"PartitionName=lab Nodes=ALL Default={default} MaxTime=1-0 State=UP"]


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
    expect(lambda: _registered_nodes(folder) >= set(names))


def _registered_nodes(folder: Path) -> set[str]:
    """Those whose daemon the controller has accepted, whatever partitions they are in."""
    listing = _ask(folder, "scontrol", "--all", "--oneliner", "show", "node")
    started = re.findall(r"NodeName=(\S+) .* State=(\S+) .* SlurmdStartTime=\d", listing)
    return {name for name, state in started if not re.search("UNKNOWN|INVAL|NOT_RESP", state)}


def stop(folder: Path) -> None:
    if not _is_lab(folder):
        raise LabError(f"{folder} is not a lab cluster's folder")
    if _daemons(folder):
        _wait(lambda: not _cancel_jobs(folder), 20)
        _end_daemons(folder)


def _cancel_jobs(folder: Path) -> list[str]:
    """Cancel the jobs of every partition, and return the ids of those that had not yet ended."""
    job_ids = _ask(folder, "squeue", "--all", "--noheader", "--format=%F").split()
    if job_ids:
        _ask(folder, "scancel", *job_ids)
    return job_ids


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


def counts(text: str) -> list[int]:
    """One number, or several with commas between them. argparse shows this function's name."""
    numbers = [int(part) for part in text.split(",")]
    if min(numbers) < 0:
        raise ValueError(text)
    return numbers


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["start", "stop", "run"])
    parser.add_argument("folder", metavar="DIR", type=lambda name: Path(name).resolve())
    parser.add_argument("--nodes", type=int, choices=[2, 3, 4], default=2)
    parser.add_argument("--cores", type=counts, default=[2], help="declared, as in 4 or 4,4,2")
    parser.add_argument("--gpus", type=counts, default=[0], help="declared, as in 4 or 4,4,0")
    parser.add_argument("--threads-per-core", type=int, choices=[1, 2, 4], default=1)
    parser.add_argument("--gpu-type", help="as in a100")
    parser.add_argument("--memory", type=int, default=64000, help="declared for each node, in MiB")
    parser.add_argument("--namespaces", action="store_true", help="a network of its own; as root")
    parser.add_argument("--rate", type=str.lower, help="of each node's link, as in 200mbit")
    parser.add_argument(
        "--second-link", type=str.lower, metavar="RATE", help="of eth1, as in 2gbit"
    )
    parser.add_argument("--accounting", action="store_true", help="with slurmdbd and MariaDB")
    parser.add_argument("--mpi", action="store_true", help="for backend: mpi; needs PMIx")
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
