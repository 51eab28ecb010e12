"""Making a rank look like one of torchrun's processes, running a script in it, and ending it."""

import contextlib
import io
import os
import runpy
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from ddlbench.core.tasks import Task
from ddlbench.implementations.world import PATIENCE, World
from ddlbench.worker import position

#: Where srun did not start the ranks, these would tell each that it is the driver's own task.
_SLURM_POSITION = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID")


def imitate_torchrun(task: Task, world: World) -> dist.Store | None:
    """Set torchrun's variables. Rank 0 gets the store at MASTER_PORT, which it has to keep."""
    store = serve_store(world.address) if world.rank == 0 else None
    address, port = world.gather([world.address, store.port] if store else None)[0]
    nodes = world.gather(world.node)
    variables = {
        "RANK": world.rank,
        "LOCAL_RANK": nodes[: world.rank].count(world.node),
        "WORLD_SIZE": world.size,
        "LOCAL_WORLD_SIZE": nodes.count(world.node),
        "GROUP_RANK": world.node,
        "GROUP_WORLD_SIZE": len(set(nodes)),
        "ROLE_NAME": "default",
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        # Lightning starts no processes and ignores Slurm's variables if it finds this one.
        "TORCHELASTIC_RUN_ID": task.id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # Rank 0 then serves the store, and so a script may also choose a port of its own.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if not position.is_under_srun():
        for name in _SLURM_POSITION:
            os.environ.pop(name, None)
    return store


def serve_store(address: str) -> dist.TCPStore:
    """`init_process_group` shares a multi-tenant server that its process has at the same port.

    No other job can then take the port meanwhile, and the server listens on only this address.
    """
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=PATIENCE,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def run_as_main(path: Path, arguments: Sequence[str]) -> int:
    """Run the script as `python -u` would from the script's folder. Return its exit status."""
    os.chdir(path.parent)
    os.environ["PWD"] = str(path.parent)
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path), *arguments]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return int(ending.code or 0)
        print(ending.code, file=sys.stderr)
        return 1
    return 0


def flush_output() -> None:
    """The script may have closed these streams, or replaced them by anything."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            if stream:
                stream.flush()


def end(exit_status: int) -> NoReturn:
    """End this process from within the script, which could catch any exception."""
    try:
        flush_output()
        end_descendants()
    finally:
        os._exit(exit_status)


def end_descendants() -> None:
    """The supervisor ends only the rank's process group, which a script's helpers may have left."""
    # A DataLoader's handler would raise an error about its killed workers. Only the main thread
    # can remove it.
    with contextlib.suppress(ValueError):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for process in list(_descendants(os.getpid())):
        with contextlib.suppress(OSError):
            # This one removes the others' semaphores once they are gone, and then ends by itself.
            if b"resource_tracker" not in Path(f"/proc/{process}/cmdline").read_bytes():
                os.kill(process, signal.SIGKILL)


def _descendants(ancestor: int) -> Iterator[int]:
    """Only Linux can tell. Elsewhere there seem to be none."""
    children: dict[int, list[int]] = {}
    for status in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            _state, parent, *_ = (status / "stat").read_bytes().rsplit(b")", 1)[1].split()
            children.setdefault(int(parent), []).append(int(status.name))
    waiting = [ancestor]
    while waiting:
        for child in children.pop(waiting.pop(), []):
            waiting.append(child)
            yield child
