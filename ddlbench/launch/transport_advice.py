"""The doctor's judgement of the transports that NCCL used.

If NCCL cannot use the fast network, it falls back to TCP without a warning. That is a fault only
where the nodes have a faster network, and TCP was not asked for.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ddlbench.core import transports

_READ_THE_LOG = "`env: {NCCL_DEBUG: INFO}` makes a run's rank0.log say why"
_ACCEPT_TCP = "set `env: {NCCL_NET: Socket}` in the site file"


@dataclass(frozen=True)
class Advice:
    finding: str
    #: It is empty if all is well.
    fix: str = ""
    #: Whether it is certain that something is wrong. Otherwise the fix is only a warning.
    is_fault: bool = False


def judge(
    transport: str | None, nodes: int, adapters: list[str], variables: Mapping[str, str]
) -> Advice:
    """`adapters` are the nodes' RDMA adapters, and `variables` are those that the ranks had."""
    if transport is None:
        fix = (
            "if NCCL_DEBUG_FILE is set, put %h.%p in its name, set NCCL_DEBUG to INFO, "
            "and have INIT among any NCCL_DEBUG_SUBSYS"
        )
        return Advice("NCCL's log does not say, so a fall-back to TCP would go unnoticed", fix)
    if not transports.has_tcp(transport):
        return Advice(transport)

    finding = f"{transport}, which is TCP"
    if nodes == 1:
        fix = (
            "let the ranks of a node share their GPUs and /dev/shm, and unset NCCL_P2P_DISABLE "
            f"and NCCL_SHM_DISABLE; {_READ_THE_LOG}"
        )
        return Advice(f"{finding}, within one node", fix, is_fault=True)
    if variables.get("NCCL_NET", "").lower() == "socket":
        return Advice(f"{finding}, as NCCL_NET asks")
    if not adapters:
        fix = (
            f"if the cluster has only Ethernet, nothing is wrong: {_ACCEPT_TCP}. Otherwise load "
            "the centre's network plug-in for NCCL, and check that the job can see the adapters"
        )
        return Advice(f"{finding}; the nodes show no faster network", fix)
    return Advice(
        finding=f"{finding}, although the nodes have {', '.join(adapters)}",
        fix=f"{_way_to_rdma(transport, adapters, variables)}. If you want TCP, {_ACCEPT_TCP}",
        is_fault=True,
    )


def _way_to_rdma(transport: str, adapters: list[str], variables: Mapping[str, str]) -> str:
    if "NET/Socket" not in transport:
        return "check FI_PROVIDER, and that the plug-in's Libfabric has the adapters' provider"
    if any(adapter.startswith("cxi") for adapter in adapters):
        return f"load the centre's Libfabric plug-in, which Slingshot needs; {_READ_THE_LOG}"
    if variables.get("NCCL_IB_DISABLE", "0") != "0":
        return "unset NCCL_IB_DISABLE"
    return (
        "check NCCL_IB_HCA, and that the workers' environment has libibverbs and any network "
        f"plug-in of the centre's; {_READ_THE_LOG}"
    )
