"""A stand-in for torch's NCCL backend. Gloo moves the bytes, under NCCL's rules.

It takes only tensors on the rank's own device. As in torch's ProcessGroupNCCL, a communicator is
created at its first use, and that waits for all of its ranks. A group has one for its collectives
and its batches of transfers, and one more for each pair of ranks that use single transfers.
"""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from cuda_stand_in.memory import CPU, HostCall

_groups = {}
#: The transfers that may still be going on, with the tensors that have to live until then.
_transfers = []
_is_in_batch = False


@dataclass
class _Group:
    name: str
    store: dist.Store
    #: The same ranks, in a group that takes CPU tensors.
    on_cpu: dist.ProcessGroup
    connected: set = field(default_factory=set)

    def connect(self, what, ranks=1):
        """At the first use, wait until this many ranks have come."""
        if what in self.connected:
            return
        self.connected.add(what)
        on_first_use(f"{what} in group {self.name}")
        if ranks > 1:
            if self.store.add(f"arrived at {what}", 1) == ranks:
                self.store.set(what, "")
            self.store.wait([what])


def install():
    dist.Backend._ensure_backend_registered("nccl")
    plugins = dist.Backend._plugins
    plugins["NCCL"] = plugins["NCCL"]._replace(creator_fn=_create_backend)
    batch_isend_irecv = dist.batch_isend_irecv

    def as_batch(transfers):
        global _is_in_batch
        _is_in_batch = True
        try:
            return batch_isend_irecv(transfers)
        finally:
            _is_in_batch = False

    dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = as_batch
    all_reduce = dist.all_reduce

    def with_device_future(tensor, *args, **kwargs):
        work = all_reduce(tensor, *args, **kwargs)
        return _FinishedSum(work, tensor) if work is not None and tensor.is_cuda else work

    dist.all_reduce = with_device_future


class _FinishedSum:
    """Gloo's own future would give DDP's hooks a CPU tensor on the device's bytes."""

    def __init__(self, work, tensor):
        self._work = work
        self._tensor = tensor

    def __getattr__(self, name):
        return getattr(self._work, name)

    def get_future(self):
        future = torch.futures.Future()
        future.set_result([self._tensor])
        return future


def on_first_use(what):
    """This is called for each new communicator and route. A watch replaces it."""


def communicate(name, operator, args, kwargs):
    """The CUDA kernel of each of torch.distributed's operators."""
    call = HostCall(args, kwargs)
    place = next(index for index, it in enumerate(args) if isinstance(it, torch.ScriptObject))
    is_transfer = name in ("send", "recv_")
    # A group that really is Gloo's is not listed.
    if group := _groups.get(dist.ProcessGroup.unbox(args[place]).group_name):
        if call.devices != {torch.device("cuda", torch.cuda.current_device())}:
            raise RuntimeError(f"{name} of tensors on {call.devices}, not on this rank's device")
        _connect(group, name, peer=args[place + 1] if is_transfer else None)
        call.args = (*call.args[:place], group.on_cpu.boxed(), *call.args[place + 1 :])
    results = call.run(operator)
    work = dist.Work.unbox(results[-1] if isinstance(results, tuple) else results)
    if is_transfer:
        _transfers[:] = [transfer for transfer in _transfers if not transfer[0].is_completed()]
        _transfers.append((work, [tensor.untyped_storage() for tensor in args[0]]))
    else:
        work.wait()
    if name == "barrier":
        torch.cuda.current_stream().synchronize()
    return results


def _connect(group, name, peer):
    if peer is None or _is_in_batch:
        communicator = "the communicator of all ranks"
        group.connect(communicator, ranks=group.on_cpu.size())
    else:
        communicator = f"the communicator of ranks {sorted([group.on_cpu.rank(), peer])}"
        group.connect(communicator, ranks=2)
    if peer is None:
        group.connect(f"the rings and trees of {communicator}")
    else:
        group.connect(f"the route {'to' if name == 'send' else 'from'} {peer} of {communicator}")


def _create_backend(options, _nccl_options):
    store, rank, size = options.store, options.group_rank, options.group_size
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout=options.timeout)
    on_cpu = dist.ProcessGroup(store, rank, size)
    on_cpu._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    on_cpu._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    _groups[options.group_id] = _Group(options.group_id, store, on_cpu)
    return gloo
