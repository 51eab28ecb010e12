"""Planning studies as a user's would be, and training all their runs in a few groups of ranks."""

from importlib.util import find_spec

import ranks

from ddlbench import Study
from ddlbench.app import workflow
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: The implementations that train on torch, and that this machine has.
NAMES = [
    name
    for name, description in IMPLEMENTATIONS.items()
    if description.trains
    and description.runs_on_torch
    and find_spec(description.package or "torch")
]
_COMMON = {"implementations": NAMES, "workers": 2, "device": "cpu", "repeats": 1}


def outcomes(studies, home, function=ranks.train_as_planned):
    """By "STUDY IMPLEMENTATION": what its run gave, or why planning refused it."""
    refusals, cases = {}, {}
    for study_name, keys in studies.items():
        folder = home / f"study-{study_name}"
        plan = workflow.prepare(Study(**_COMMON | keys, breakdown=False), folder)
        for run in plan.runs:
            implementation = run.config.implementation
            name = f"{study_name} {implementation}"
            if reason := plan.unsupported.get(run.config.id):
                refusals[name] = {"status": "unsupported", "reason": reason}
            else:
                arguments = {"implementation": implementation, "folder": str(folder / run.path)}
                cases[name] = ranks.case(function, run.processes, arguments)
    return refusals | ranks.run(cases, home)
