"""How a result spells the transports that NCCL used, as in "P2P, NET/IB".

    P2P            directly between the GPUs of a node, over NVLink, Infinity Fabric or PCIe
    NVLS           through NVLink switches that add the values up themselves
    SHM            through the node's shared memory
    NET/NAME       through the network. NAME is IB, Socket, or the name of a plug-in
    COLLNET/NAME   through network switches that add the values up themselves

The name of a Libfabric plug-in is followed by its provider, as in "NET/Libfabric (cxi)".
"""

import re
from collections.abc import Iterable

_KINDS = ("P2P", "NVLS", "SHM", "NET", "COLLNET")
_TCP = re.compile(r"NET/Socket\b|\((tcp|sockets)\)")


def joined(transports: Iterable[str]) -> str | None:
    """Each transport once, with those within a node first. It is None if there are none."""
    ordered = sorted(set(transports), key=lambda name: (_KINDS.index(name.split("/")[0]), name))
    return ", ".join(ordered) or None


def has_tcp(transport: str) -> bool:
    """Whether any data went by TCP, through NCCL's own sockets or through those of Libfabric."""
    return bool(_TCP.search(transport))
