"""The launches that a study's configurations call for: repeats, checks and traces."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ddlbench import records
from ddlbench.errors import InputError
from ddlbench.spec import Spec
from ddlbench.study import cluster
from ddlbench.study import folder as folders
from ddlbench.study.parameters import MAX_RUNS

if TYPE_CHECKING:
    from ddlbench.study.plan import Plan

#: Runs that differ in any of these are verified apart.
_CHECKED_KEYS = (
    *("device", "backend", "tuned", "layout", "checkpoint", "deferred_batch_norm", "optimizer"),
    *("clip", "accumulation", "sharding", "zero_stage"),
)


def _largest(plan: "Plan", specs: list[Spec]) -> list[Spec]:
    """The training runs at the largest size that each implementation can do, in each variant."""
    variants = defaultdict(list)
    for spec in specs:
        if spec.config.id not in plan.unsupported and spec.config.phase == "training":
            keys = ("implementation", *_CHECKED_KEYS)
            variants[tuple(getattr(spec.config, key) for key in keys)].append(spec)
    found = []
    for same in variants.values():
        most = max(spec.config.workers for spec in same)
        found += [spec for spec in same if spec.config.workers == most]
    return found


def runs(plan: "Plan", specs: list[Spec]) -> Iterator[Spec]:
    study, code = plan.study, folders.worker_path()
    to_verify = {spec.config.id for spec in _largest(plan, specs)} if study.verify else set()
    nodes = _each_node(plan, specs)
    for spec in specs:
        config, verdict = spec.config, None
        if config.id in to_verify:  # whichever of these runs comes first does it
            keys = ("workers", "nodes", *_CHECKED_KEYS)
            unique = records.digest([code, spec.site, *(getattr(config, key) for key in keys)])
            verdict = f"verdicts/{config.implementation}-{unique}.json"
        run = replace(
            spec, save_weights=study.save_weights and config.phase == "training", verdict=verdict
        )
        for node in nodes if config.nodes == 1 else [None]:
            for repeat in range(study.repeats):
                seed = study.seed * MAX_RUNS + repeat
                if node:  # the nodes' runs are pooled, so each is a repeat with a seed of its own
                    seed = int(records.digest([seed, node]), 16) % 2**32
                yield replace(run, repeat=repeat, seed=seed, node=node)
        more = {
            "trace": study.trace and config.layout and config.workers > 1,
            "memory": study.memory_run,
            "profiler": study.profile,
        }
        if config.id not in plan.unsupported and config.phase != "collectives":
            yield from (replace(spec, kind=kind) for kind, is_wanted in more.items() if is_wanted)


def _each_node(plan: "Plan", specs: list[Spec]) -> list[str | None]:
    """The nodes that each single-node run is repeated on. None is whichever Slurm picks."""
    if not plan.study.each_node or plan.site.is_local:
        return [None]
    nodes = cluster.nodes(plan.site.partition_names[:1])[1]
    if not (usable := [node.name for node in nodes if node.is_up]):
        raise InputError("each_node: no node of the partition is in service")
    if left_out := [node.name for node in nodes if not node.is_up]:
        plan.notes.append(f"Not in service, and left out: {', '.join(left_out)}.")
    runs = plan.study.repeats * sum(len(usable) if s.config.nodes == 1 else 1 for s in specs)
    if runs > MAX_RUNS:
        raise InputError(f"on {len(usable)} nodes this is {runs:,} runs; the limit is {MAX_RUNS:,}")
    return [*usable]


def checks(plan: "Plan", specs: list[Spec]) -> Iterator[Spec]:
    """For `ddlbench verify`: each workload at its largest size, or the reason why at none."""
    groups = defaultdict(list)
    for spec in (spec for spec in specs if spec.config.phase == "training"):
        groups[spec.config.implementation, spec.config.model, spec.data.fingerprint].append(spec)
    for group in groups.values():
        yield from (replace(spec, kind="verify") for spec in _largest(plan, group) or group[-1:])
