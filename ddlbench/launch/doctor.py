"""`ddlbench doctor`: one tiny job on the compute nodes, and the mend for each fault it finds."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.records import Record
from ddlbench.core.resources import SHIPPED
from ddlbench.core.tasks import DoctorTask, Task
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study import sites
from ddlbench.study.configurations import data_dir_of
from ddlbench.study.defaults import default_threads
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan

SECONDS = 180
_PYTHON = (
    "name a Python that has torch 2.9 or later with `python`, `conda` or `image` in the site file"
)


@dataclass(frozen=True)
class Check:
    subject: str
    is_ok: bool
    finding: str
    fix: str = ""
    is_optional: bool = False  # only some studies need it


def plan_for(site_name: str, data_dir: str | None) -> Plan:
    """A task for each of the site's environments, on two nodes where it has two."""
    site = sites.load(Study(site=site_name).site)
    site.check_account()
    is_one_node = site.is_local or site.nodes == 1
    study = Study(site=site_name, data_dir=data_dir, pack=True)
    device = "cuda" if site.gpus_per_node else "cpu"
    workers = min(2, site.gpus_per_node or site.cores_per_node or 1) if is_one_node else 2
    if site.doctor_partition:
        site = site.model_copy(update={"partition": [sites.Partition(name=site.doctor_partition)]})
    shared = [name for name in IMPLEMENTATIONS if name not in site.environments]
    tasks: list[Task] = [
        DoctorTask(
            config=Config(
                implementation=names[0],
                workers=workers,
                workers_per_node=workers if is_one_node else 1,
                device=device,
                threads=default_threads(site, device),
            ),
            site=site.name,
            processes=workers,
            timeout=SECONDS,
            scratch=site.scratch,
            implementations=names,
            data_dir=str(data_dir_of(study, site)),
        )
        for names in filter(None, [shared, *([name] for name in site.environments)])
    ]
    return Plan(study, site, tasks=tasks)


def checks(plan: Plan, folder: Path) -> list[Check]:
    """What the doctor's tasks found. This only reads: the plan has been executed in `folder`."""
    return list(dict.fromkeys(c for task in plan.tasks for c in _checks(plan, task, folder)))


def _checks(plan: Plan, spec: Task, folder: Path) -> Iterator[Check]:
    task = folder / spec.path
    result, logs = folders.outcome(task), task / "logs" / "attempt1"
    reason, name = result["reason"], spec.config.implementation
    whose = f" for {name}" * (name in plan.site.environments)
    shared = "use --out on a file system that the compute nodes share, such as scratch"
    if not logs.exists():
        if "sbatch refused" in reason or "never start" in reason:
            mend = "check account, partition, qos and gpu_request in the site file"
            yield Check("job", False, reason, mend)
        elif "left no log" in reason:
            yield Check("study folder", False, reason, shared)
        else:
            mend = (
                "check modules and setup; if the nodes cannot run this Python, set launcher_python"
            )
            yield Check(f"set-up{whose}", False, reason, mend)
        return
    yield Check("job", True, f"{result['job_id']} on {plan.site.name}")
    found = [r for r in map(records.read, sorted(logs.glob("findings*.json"))) if r]
    if not found and result["status"] == "unavailable":
        yield Check(f"python{whose}", False, reason, _PYTHON)
    elif len(list(logs.glob("rank*.log"))) < spec.processes:
        yield Check("ranks", False, reason, f"check srun_options and the Python{whose}; {shared}")
    else:
        yield Check("study folder", True, "every node can write to it")
        for findings in found:
            yield from _of_a_rank(plan, spec, findings, whose)
        where = f"{spec.config.nodes} nodes" if spec.config.nodes > 1 else "one node"
        mend = "set `interface` in the site file to one that joins the nodes; see `ip addr` on one"
        if result["status"] != "unavailable":  # for want of a GPU, which has been said
            is_ok = result["status"] == "ok"
            yield Check(
                f"all-reduce on {where}{whose}", is_ok, reason or result["all_reduce"], mend
            )


def _of_a_rank(plan: Plan, spec: Task, found: Record, whose: str) -> Iterator[Check]:
    host, missing = found["host"], found["missing"]
    is_recent = [*map(int, found["torch"].split(".")[:2])] >= [2, 9]
    yield Check(f"torch{whose}", is_recent, f"{found['torch']} in {found['python']}", _PYTHON)
    said = found["torchvision"] or missing["torchvision"]
    mend = "install the torchvision that goes with that torch"
    yield Check(f"torchvision{whose}", "torchvision" not in missing, said, mend)
    for name in spec.implementations:
        if package := IMPLEMENTATIONS[name].package:
            how = f"-m pip install {package}"
            if package == "horovod":
                how = f"{SHIPPED}/environments/build_horovod.py" + " --nccl" * bool(found["gpus"])
            mend = f"run {found['python']} {how}, or give {name} a Python under `environments`"
            yield Check(name, name not in missing, missing.get(name, "installed"), mend, True)
    if spec.config.device == "cuda":
        mend = (
            "check gpu_request in the site file, and that the driver is new enough for this torch"
        )
        mend = mend if found["built_for_gpus"] else "install a CUDA or ROCm build of torch"
        gpus = ", ".join(found["gpus"]) or "torch sees no GPU"
        yield Check(f"devices on {host}{whose}", bool(found["gpus"]), gpus, mend)
    else:
        yield Check("devices", True, "the site declares no GPUs, so runs use the CPU")
    data_dir = spec.data_dir
    mend = "make it, or set data_dir to a folder that the compute nodes share"
    # A folder that this host lacks too matters only once a study needs files.
    is_optional = not Path(data_dir).exists()
    yield Check(f"data on {host}", found["data"], data_dir, mend, is_optional)
    if plan.site.scratch:
        mend = "set `scratch` to a node-local folder; some sites have it requested in gpu_request"
        yield Check(f"scratch on {host}", found["scratch"], plan.site.scratch, mend, True)
