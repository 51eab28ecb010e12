"""The profiles that a study calls for: one for each model and kind of worker.

Pipelines take their cuts from a profile, and the report and the advice their predictions.
"""

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from ddlbench import records
from ddlbench.records import Record
from ddlbench.spec import Config, Spec
from ddlbench.study.expansion import room_on_a_node

if TYPE_CHECKING:
    from ddlbench.study.plan import Plan


def add(plan: "Plan") -> None:
    """Advice is given on sizes that the site cannot run, too, and on models that cannot be cut."""
    specs = {s.config.id: s for s in plan.specs if s.config.phase == "training"}
    possible = [spec for key, spec in specs.items() if key not in plan.unsupported]
    is_compared = plan.study.breakdown and any(spec.config.workers > 1 for spec in possible)
    for_advice, served = plan.only_profiles, defaultdict(list)
    for spec in specs.values() if for_advice else possible:
        workload = plan.workloads[spec.config.model, spec.config.data_label]
        is_timed = (is_compared or for_advice) and spec.kind != "verify" and not spec.config.compile
        if isinstance(workload, str) or not (is_timed or _needs_cuts(spec.config)):
            continue
        if for_advice or not isinstance(workload.layers, str):
            served[spec.profile_path].append(spec)
    paths: dict[str, Record] = {}  # by config id
    profiles = []
    for path, members in served.items():
        requests = {}
        for spec in (spec for spec in members if spec.config.id not in plan.unsupported):
            config = spec.config
            paths[config.id] = {"profile": path, "layers": f"{path}/layers-{config.rows}.json"}
            if _needs_cuts(config):
                partition = f"partitions/{records.digest([config.id, spec.site])}.json"
                requests[partition], paths[config.id]["partition"] = config, partition
        profiles.append(replace(_profile(plan, members), requests=requests))
    plan.specs = [replace(spec, **paths.get(spec.config.id, {})) for spec in plan.specs] + profiles


def _needs_cuts(config: Config) -> bool:
    has_stages = config.workers > 1 and (config.replicas is None or len(config.replicas) > 1)
    return bool(config.layout and not config.cuts and has_stages)


def _profile(plan: "Plan", members: list[Spec]) -> Spec:
    """Two ranks on a node and two nodes are enough to measure both links."""
    site, configs = plan.site, [spec.config for spec in members]
    room = room_on_a_node(site, configs[0].device, configs[0].threads) or 1
    room = min(room, max(plan.study.workers_per_node or [room]))
    per_node, nodes = max(c.workers_per_node for c in configs), max(c.nodes for c in configs)
    if plan.only_profiles:
        gpus = 2 * min(room, 2) * (configs[0].device == "cuda")
        has_two = not site.partition or any(p.holds(2, gpus) for p in site.partition)
        per_node, nodes = room, (site.nodes or 2) if has_two else 1
    per_node, nodes = min(per_node, 2), min(nodes, 2)
    config = replace(
        configs[0], implementation="pytorch", backend=None, compile=False, workers=per_node * nodes,
        workers_per_node=per_node,
    )  # fmt: skip
    # A batch that is only asked about may be far too large for one device.
    rows = {min(c.rows, c.batch_size) if c.id in plan.unsupported else c.rows for c in configs}
    return replace(
        members[0], kind="profile", config=config, processes=config.workers, verdict=None,
        node=None, scratch=None, rows=sorted(rows), room=room, thorough=plan.only_profiles,
        datasets={spec.config.data_label: spec.data for spec in members},
    )  # fmt: skip
