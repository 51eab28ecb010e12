"""A rank finds its peers, devices and cores, and checks that they are what the task asked for."""

import os
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ddlbench.core.config import usual_backend
from ddlbench.core.errors import Unavailable
from ddlbench.core.tasks import Task
from ddlbench.implementations.world import PATIENCE, World
from ddlbench.worker import cores, mpi, network, position, rendezvous
from ddlbench.worker.position import ProcessPlace

_CONNECT_TIMEOUT = timedelta(minutes=2)


def join(task: Task, logs: Path) -> World:
    """Meet the task's other ranks, and set the variables that the frameworks expect."""
    config = task.config
    here = position.locate(task.processes)
    _check_position(here, task)

    backend = config.backend or usual_backend(config.device)
    interface, address = _choose_network(backend, task.resources.nodes)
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
        backend=backend,
    )


def take_cores(world: World, task: Task) -> bool:
    """Give each rank cores of its own. Return whether any machine has too few for its ranks."""
    wanted = task.config.threads * len(world.devices)
    allowed = cores.usable_cores()
    this_machine = cores.machine()
    # The hardware threads that each rank on this machine may use, by rank.
    neighbours = {
        rank: cpus
        for rank, (its_machine, cpus) in enumerate(world.gather([this_machine, allowed]))
        if its_machine == this_machine
    }
    sharers = [rank for rank, cpus in neighbours.items() if cpus == allowed]
    is_on_cpu = task.config.device == "cpu"

    # Where Slurm has not confined the job, some of the allowed cores may belong to other jobs.
    physical = cores.physical_cores()
    is_confined = len(physical if is_on_cpu else allowed) <= wanted * len(sharers)
    if is_confined or not position.is_under_srun():
        cores.pin(cores.share(physical, len(sharers), wanted, sharers.index(world.rank)))
    torch.set_num_threads(wanted)

    machine_cpus = {cpu for cpus in neighbours.values() for cpu in cpus}
    is_short = wanted * len(neighbours) > min(len(machine_cpus), cores.quota())
    # A second hardware thread is enough to feed a GPU, but it adds little arithmetic.
    if is_on_cpu:
        taken = world.gather(sorted({cores.core_name(cpu) for cpu in cores.usable_cores()}))
        # One process may hold several workers, as torchgpipe's does.
        by_worker = [taken[rank] for rank in neighbours for _ in world.devices]
        is_short = is_short or cores.are_too_few(by_worker, task.config.threads)
    return any(world.gather(is_short))


def _choose_network(backend: str, nodes: int) -> tuple[str, str]:
    """This rank's interface and address."""
    if nodes == 1:
        if backend == "mpi":
            mpi.stay_within_node()
        return network.use_loopback()
    has_site_chosen = "GLOO_SOCKET_IFNAME" in os.environ
    interface, address = network.use_link_between_nodes(backend)
    if backend == "mpi" and (has_site_chosen or network.is_loopback(address)):
        mpi.use_interfaces(os.environ["GLOO_SOCKET_IFNAME"])
    return interface, address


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


def _store(here: ProcessPlace, address: str, logs: Path) -> dist.Store:
    """The key-value store through which the ranks meet. Rank 0 serves it, and writes where."""
    if here.size == 1:
        return dist.HashStore()
    rendezvous_file = logs / "rendezvous.json"
    if here.rank == 0:
        return _serve_store(address, here.size, rendezvous_file)
    return _connect_to_store(here, rendezvous_file)


def _serve_store(address: str, size: int, rendezvous_file: Path) -> dist.Store:
    # The system picks the port, so jobs that share a node cannot collide.
    listener = socket.create_server((address, 0), backlog=max(size, 128))
    port = listener.getsockname()[1]
    rendezvous.announce(rendezvous_file, address, port)
    return dist.TCPStore(
        address, port, size, is_master=True, timeout=PATIENCE, master_listen_fd=listener.detach()
    )


def _connect_to_store(here: ProcessPlace, rendezvous_file: Path) -> dist.Store:
    address, port = rendezvous.wait(rendezvous_file, here)
    store = dist.TCPStore(address, port, here.size, is_master=False, timeout=_CONNECT_TIMEOUT)
    store.set_timeout(PATIENCE)
    return store
