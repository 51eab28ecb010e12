"""The order in which things are done: plan, save the plan, launch, and follow the jobs."""

from pathlib import Path

from ddlbench.core.errors import InputError
from ddlbench.launch import launchers
from ddlbench.study import expansion
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan, Purpose, make_plan


def plan_study(
    study: Study, folder: Path | None = None, purpose: Purpose = Purpose.BENCHMARK
) -> Plan:
    """With a study folder, data is downloaded and prepared in it. Without, nothing is written."""
    expansion.combinations(study)
    site = launchers.describe_site(study.site)
    if folder:
        site.check_account()
    states = launchers.node_states(site) if study.each_node else {}
    in_service = [name for name, is_up in states.items() if is_up]
    if states and not in_service:
        raise InputError("each_node: no node of the partition is in service")
    plan = make_plan(study, site, folder, purpose, in_service)
    if left_out := [name for name, is_up in states.items() if not is_up]:
        plan.notes.append(f"Not in service, and therefore left out: {', '.join(left_out)}.")
    return plan
