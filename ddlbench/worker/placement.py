"""A rank finds its peers, devices and cores, and checks that they are what was asked for."""

import fcntl
import os
import socket
import struct
import sys
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ddlbench.core import records
from ddlbench.core.config import usual_backend
from ddlbench.core.errors import Unavailable
from ddlbench.core.tasks import Task
from ddlbench.implementations.world import PATIENCE, World
from ddlbench.worker.cores import machine, pin, quota, usable_cores

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def join(spec: Task, logs: Path) -> World:
    env, config = os.environ, spec.config
    if "DDLBENCH_RANK" in env:
        rank = local_rank = int(env["DDLBENCH_RANK"])
        size, node = spec.processes, 0
    else:
        names = ("PROCID", "LOCALID", "STEP_NUM_TASKS", "NODEID")
        rank, local_rank, size, node = (int(env[f"SLURM_{name}"]) for name in names)
    if size != spec.processes:
        raise RuntimeError(f"{size} ranks were started, not the {spec.processes} asked for")
    if node != rank // config.workers_per_node:
        layout = f"{config.workers_per_node} to a node"
        raise RuntimeError(f"rank {rank} was started on node {node}, but {layout} was asked for")
    address = LOOPBACK if config.nodes == 1 else _own_address()
    interface = _interface(address)
    if config.nodes == 1:
        env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = interface
    interface = env.setdefault("GLOO_SOCKET_IFNAME", interface).split(",")[0]
    if config.device == "cpu":  # or a framework might help itself to a GPU
        env["CUDA_VISIBLE_DEVICES"] = ""
    env.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(size))
    devices = _devices(config.device, local_rank, config.workers // size)
    backend = config.backend or usual_backend(config.device)
    store = _store(rank, size, address, logs)
    return World(rank, size, node, address, interface, devices, store, backend)


def take_cores(world: World, spec: Task) -> bool:
    """Give each rank cores of its own. True if the run has fewer cores than it asked for."""
    wanted = spec.config.threads * len(world.devices)
    allowed = usable_cores()
    everyone = world.gather([machine(), allowed])
    sharers = [rank for rank, other in enumerate(everyone) if other == [machine(), allowed]]
    # Where Slurm has not confined the job, the other cores may be other jobs'.
    is_ours = "DDLBENCH_RANK" in os.environ or len(allowed) <= wanted * len(sharers)
    if is_ours:
        first = sharers.index(world.rank) * wanted
        pin(allowed[(first + i) % len(allowed)] for i in range(wanted))
    torch.set_num_threads(wanted)
    ranks = Counter(name for name, _ in everyone)
    cores = Counter(name for name, _ in {(name, core) for name, cs in everyone for core in cs})
    short = ranks[machine()] * wanted > min(cores[machine()], quota())
    return any(world.gather(short))


def _devices(kind: str, local_rank: int, count: int) -> list[torch.device]:
    if kind == "cpu":
        return [torch.device("cpu")] * count
    first, visible = local_rank * count, torch.cuda.device_count()
    if first + count > visible:
        host = socket.gethostname()
        raise Unavailable(
            f"torch sees {visible} GPUs on {host}, and this run needs {first + count}"
        )
    torch.cuda.set_device(first)
    return [torch.device("cuda", index) for index in range(first, first + count)]


def _own_address() -> str:
    """The address that leads to another node. A node's own name often resolves to loopback."""
    nodes = dict(pair.split("=") for pair in os.environ.get("DDLBENCH_NODES", "").split())
    peers = [address for name, address in nodes.items() if name != os.environ["SLURMD_NODENAME"]]
    if not peers:
        raise RuntimeError("scontrol did not give the addresses of this job's nodes")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peers[0], 9))  # only chooses a route; nothing is sent
        return probe.getsockname()[0]


def _interface(address: str) -> str:
    if address.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:  # it has no IPv4 address
                continue
            if socket.inet_ntoa(reply[20:24]) == address:
                return name
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return chosen
    raise RuntimeError(f"no network interface has {address}; set `interface` in the site file")


def _store(rank: int, size: int, address: str, logs: Path) -> Any:
    """Rank 0 listens on a port that the system picks, so jobs that share a node cannot collide."""
    if size == 1:
        return dist.HashStore()
    note = logs / "rendezvous.json"
    if rank == 0:
        listener = socket.create_server((address, 0), backlog=max(size, 128))
        port = listener.getsockname()[1]
        records.write(note, {"address": address, "port": port})
        fd = listener.detach()
        return dist.TCPStore(address, port, size, True, PATIENCE, master_listen_fd=fd)
    # Listing the folder makes a network file system look again, which asking for the file may not.
    while note not in logs.iterdir() or not (where := records.read(note)):
        time.sleep(0.02)
    store = dist.TCPStore(where["address"], where["port"], size, False, timedelta(minutes=2))
    store.set_timeout(PATIENCE)
    return store
