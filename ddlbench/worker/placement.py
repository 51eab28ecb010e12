"""A rank finds its peers, devices and cores, and checks that they are what the task asked for."""

import fcntl
import os
import socket
import struct
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ddlbench.core import records
from ddlbench.core.config import usual_backend
from ddlbench.core.errors import Unavailable
from ddlbench.core.tasks import Task
from ddlbench.implementations.world import PATIENCE, World
from ddlbench.worker import position
from ddlbench.worker.cores import machine, pin, quota, usable_cores
from ddlbench.worker.position import ProcessPlace

LOOPBACK = "127.0.0.1"
#: Linux's request for the IPv4 address of a network interface.
_SIOCGIFADDR = 0x8915
_CONNECT_TIMEOUT = timedelta(minutes=2)


def join(task: Task, logs: Path) -> World:
    """Meet the task's other ranks, and set the variables that the frameworks expect."""
    config = task.config
    here = position.locate(task.processes)
    _check_position(here, task)

    is_one_node = task.resources.nodes == 1
    address = LOOPBACK if is_one_node else _routable_address()
    interface = _choose_interface(address, is_one_node)
    os.environ.update(
        RANK=str(here.rank), LOCAL_RANK=str(here.local_rank), WORLD_SIZE=str(here.size)
    )
    if config.device == "cpu":
        # Otherwise a framework might use a GPU without being asked to.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    devices = _take_devices(config.device, here.local_rank, count=config.workers // here.size)
    return World(
        rank=here.rank,
        size=here.size,
        node=here.node,
        address=address,
        interface=interface,
        devices=devices,
        store=_store(here, address, logs),
        backend=config.backend or usual_backend(config.device),
    )


def take_cores(world: World, task: Task) -> bool:
    """Give each rank cores of its own. Return whether any machine has too few for its ranks."""
    wanted = task.config.threads * len(world.devices)
    allowed = usable_cores()
    this_machine = machine()
    # The cores that each rank on this machine may use, by rank.
    neighbours = {
        rank: cores
        for rank, (its_machine, cores) in enumerate(world.gather([this_machine, allowed]))
        if its_machine == this_machine
    }
    sharers = [rank for rank, cores in neighbours.items() if cores == allowed]

    # Where Slurm has not confined the job, some of the allowed cores may belong to other jobs.
    is_confined = len(allowed) <= wanted * len(sharers)
    if is_confined or not position.is_under_srun():
        first = sharers.index(world.rank) * wanted
        pin(allowed[index % len(allowed)] for index in range(first, first + wanted))
    torch.set_num_threads(wanted)

    machine_cores = {core for cores in neighbours.values() for core in cores}
    is_short = wanted * len(neighbours) > min(len(machine_cores), quota())
    return any(world.gather(is_short))


def _check_position(here: ProcessPlace, task: Task) -> None:
    if here.size != task.processes:
        raise RuntimeError(f"{here.size} ranks were started, not the {task.processes} asked for")
    per_node = task.config.workers_per_node
    if here.node != here.rank // per_node:
        raise RuntimeError(
            f"rank {here.rank} was started on node {here.node}, "
            f"but {per_node} ranks per node were asked for"
        )


def _take_devices(kind: str, local_rank: int, count: int) -> list[torch.device]:
    if kind == "cpu":
        return [torch.device("cpu")] * count
    first = local_rank * count
    needed = first + count
    visible = torch.cuda.device_count()
    if needed > visible:
        host = socket.gethostname()
        raise Unavailable(f"torch sees {visible} GPUs on {host}, and this run needs {needed}")
    torch.cuda.set_device(first)
    return [torch.device("cuda", index) for index in range(first, needed)]


def _routable_address() -> str:
    """This node's address on the route to another node. Its name often resolves to loopback."""
    peer = position.peer_address()
    if peer is None:
        raise RuntimeError("scontrol did not give the addresses of this job's nodes")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # Connecting a UDP socket only chooses a route. Nothing is sent.
        probe.connect((peer, 9))
        return probe.getsockname()[0]


def _choose_interface(address: str, is_one_node: bool) -> str:
    """Tell the backends which network interface to use, and return its name."""
    interface = _interface_with(address)
    if is_one_node:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        return interface
    # Between nodes, the site's own choice comes first. It may name several interfaces.
    return os.environ.setdefault("GLOO_SOCKET_IFNAME", interface).split(",")[0]


def _interface_with(address: str) -> str:
    if address.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    for _, interface in socket.if_nameindex():
        if _address_of(interface) == address:
            return interface
    if site_choice := os.environ.get("GLOO_SOCKET_IFNAME"):
        return site_choice
    raise RuntimeError(f"no network interface has {address}; set `interface` in the site file")


def _address_of(interface: str) -> str | None:
    """Its IPv4 address, if it has one."""
    with socket.socket() as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])


def _store(here: ProcessPlace, address: str, logs: Path) -> dist.Store:
    """The key-value store through which the ranks meet. Rank 0 serves it, and writes where."""
    if here.size == 1:
        return dist.HashStore()
    rendezvous_file = logs / "rendezvous.json"
    if here.rank == 0:
        return _serve_store(address, here.size, rendezvous_file)
    return _connect_to_store(here.size, rendezvous_file)


def _serve_store(address: str, size: int, rendezvous_file: Path) -> dist.Store:
    # The system picks the port, so jobs that share a node cannot collide.
    listener = socket.create_server((address, 0), backlog=max(size, 128))
    port = listener.getsockname()[1]
    records.write(rendezvous_file, {"address": address, "port": port})
    return dist.TCPStore(
        address, port, size, is_master=True, timeout=PATIENCE, master_listen_fd=listener.detach()
    )


def _connect_to_store(size: int, rendezvous_file: Path) -> dist.Store:
    while True:
        # Listing the folder makes a network file system look again. Opening the file may not.
        is_listed = rendezvous_file in rendezvous_file.parent.iterdir()
        if is_listed and (server := records.read(rendezvous_file)):
            break
        time.sleep(0.02)
    store = dist.TCPStore(
        server["address"], server["port"], size, is_master=False, timeout=_CONNECT_TIMEOUT
    )
    store.set_timeout(PATIENCE)
    return store
