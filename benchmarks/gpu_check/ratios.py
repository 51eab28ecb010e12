"""The two parts that measure ddlbench's speed, as a ratio to that of another training loop."""

import math
from dataclasses import asdict
from statistics import geometric_mean, stdev

from ddlbench.core import records
from gpu_check import sizes
from gpu_check.part import Workspace
from gpu_check.sizes import Size

BARE_LOOP_TARGET = 0.98
TUTORIAL_TARGET = 3


def bare_loop(workspace: Workspace) -> None:
    from direct import task_of
    from speed import against_bare

    size = sizes.of_bare_loop(workspace.settings)
    workspace.note(what=f"{size}, against a bare loop", size=asdict(size))
    task = task_of("pytorch", size.model, size.noise, threads=sizes.threads(1), **size.keys)
    ratios = against_bare(task, workspace.study, size.rounds)
    judge(workspace, ratios, size, BARE_LOOP_TARGET, target_precision="bf16")


def tutorial(workspace: Workspace) -> None:
    from speed import against_tutorial

    size = sizes.of_tutorial(workspace.settings)
    workspace.note(what=f"{size}, against the tutorial script", size=asdict(size))
    ratios = against_tutorial(workspace.study, size.model, rounds=size.rounds, **size.keys)
    judge(workspace, ratios, size, TUTORIAL_TARGET, target_precision="fp32")
    # If the target is missed, this tells whether ddlbench was slow or the script was fast.
    for result in map(records.read, workspace.study.glob("runs/*/result.json")):
        workspace.note(samples_per_second=(result or {}).get("samples_per_second"))


def judge(
    workspace: Workspace, ratios: list[float], size: Size, target: float, target_precision: str
) -> None:
    """Note the ratio and its spread. A target is judged only on the work that it was set for."""
    settings = workspace.settings
    not_judged_because = None
    if not settings.is_real_gpu:
        not_judged_because = "the device is not known to be a GPU"
    elif settings.is_small:
        not_judged_because = "the sizes are small"
    elif size.precision != target_precision:
        not_judged_because = f"this GPU has no {target_precision}"

    ratio = geometric_mean(ratios)
    logs = [math.log(each) for each in ratios]
    workspace.note(
        ratio=ratio,
        lowest=min(ratios),
        highest=max(ratios),
        relative_standard_error=stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else None,
        ratios=ratios,
        target=target,
        target_met=None if not_judged_because else ratio >= target,
        not_judged_because=not_judged_because,
    )
    if not not_judged_because and ratio < target:
        workspace.note(failure="the target was missed")
