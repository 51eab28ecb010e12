"""`ddlbench doctor`: one tiny job on the compute nodes, and a fix for each fault that it finds."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.outcomes import LinkFindings, NodeFindings
from ddlbench.core.resources import SHIPPED
from ddlbench.core.tasks import DoctorTask
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.launch import endings, launchers, transport_advice
from ddlbench.study.configurations import data_dir_of
from ddlbench.study.defaults import default_threads
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan
from ddlbench.study.refusals import size_refusal
from ddlbench.study.sites import Partition, Site
from ddlbench.worker import diagnosis

TIMEOUT_SECONDS = 180
OLDEST_TORCH = (2, 9)
#: An unused interface is pointed out if it is this many times faster than the one in use.
FASTER_INTERFACE = 2
#: If NCCL used the fastest interface, it would get at least this share of its rate.
LEAST_SHARE_OF_LINK = 0.25

_FIX_PYTHON = (
    f"name a Python that has torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later "
    "with `python`, `conda` or `image` in the site file"
)
_FIX_STUDY_FOLDER = "use --out on a file system that the compute nodes share, such as scratch"


@dataclass(frozen=True)
class Check:
    subject: str
    is_ok: bool
    finding: str
    #: What to do if it is not ok.
    fix: str = ""
    #: Whether only some studies need it.
    is_optional: bool = False


def plan_for(site: str, data_dir: str | None) -> Plan:
    """A task for each of the site's Python environments, on two nodes if a job can have two."""
    study = Study(site=site, data_dir=data_dir, pack=True)
    described = launchers.describe_site(study.site)
    described.check_account()
    described.check_images()
    if described.doctor_partition:
        described = described.replacing(partition=[Partition(name=described.doctor_partition)])
    by_environment = [[name] for name in described.environments]
    usable = [
        n for n, it in IMPLEMENTATIONS.items() if described.gpus_per_node or not it.needs_gpus
    ]
    if sharing := [name for name in usable if name not in described.environments]:
        by_environment.insert(0, sharing)
    plan = Plan(study, described)
    plan.tasks += [_task(study, described, implementations) for implementations in by_environment]
    return plan


def _task(study: Study, site: Site, implementations: list[str]) -> DoctorTask:
    """The task that checks the environment which these implementations share."""
    device = "cuda" if site.gpus_per_node else "cpu"
    has_two_nodes = site.nodes != 1 and not size_refusal(site, 2, 2 if site.gpus_per_node else 0)
    if has_two_nodes:
        workers = 2
        workers_per_node = 1
    else:
        workers = min(2, site.gpus_per_node or site.cores_per_node or 1)
        workers_per_node = workers
    config = Config(
        implementation=implementations[0],
        workers=workers,
        workers_per_node=workers_per_node,
        device=device,
        threads=default_threads(site, device),
    )
    return DoctorTask(
        config=config,
        site=site.name,
        processes=workers,
        timeout=TIMEOUT_SECONDS,
        scratch=site.scratch,
        implementations=implementations,
        data_dir=str(data_dir_of(study, site)),
    )


def checks(plan: Plan, folder: Path) -> list[Check]:
    """What the tasks of a plan from `plan_for` have found. This only reads their records."""
    all_checks: list[Check] = []
    if plan.site.as_of:
        all_checks.append(Check("site file", True, f"its facts are as of {plan.site.as_of}"))
    for task in plan.tasks:
        if isinstance(task, DoctorTask):
            all_checks += _Examination(task, plan.site, folder).checks()
    # Most findings are the same on every node and in every environment.
    return list(dict.fromkeys(all_checks))


class _Examination:
    """The checks of one task, and so of one Python environment."""

    def __init__(self, task: DoctorTask, site: Site, folder: Path) -> None:
        self.task = task
        self.site = site
        self.outcome = folders.outcome(folder / task.path)
        self.reason = self.outcome.get("reason") or ""
        self.logs = folder / task.path / "logs" / "attempt1"
        implementation = task.config.implementation
        #: The words that a subject ends with, if this is an implementation's own environment.
        self.for_whom = f" for {implementation}" if implementation in site.environments else ""

    def checks(self) -> Iterator[Check]:
        """They follow the job, and stop at the first step that it did not get past."""
        if not self.logs.exists():
            yield self._why_it_did_not_start()
            return
        yield Check("job", True, f"{self.outcome['job_id']} on {self.site.name}")

        stored = [records.read(path) for path in sorted(self.logs.glob("findings*.json"))]
        all_findings = [cast(NodeFindings, record) for record in stored if record]
        is_unavailable = self.outcome["status"] == "unavailable"
        # A rank that reports an exception has started, and has found the study folder.
        has_raised = diagnosis.has_error_report(self.logs)
        if (is_unavailable or has_raised) and not all_findings:
            yield Check(f"python{self.for_whom}", False, self.reason, _FIX_PYTHON)
            return
        has_succeeded = self.outcome["status"] == "ok"
        if len(all_findings) < self.task.processes and not (has_succeeded or has_raised):
            fix = f"check srun_options and the Python{self.for_whom}; {_FIX_STUDY_FOLDER}"
            yield Check("ranks", False, self.reason, fix)
            return
        yield Check("study folder", True, "every node can write to it")

        for findings in all_findings:
            yield from self._software(findings)
            yield self._devices(findings)
            yield from self._folders(findings)
        # At this point, `unavailable` means that a GPU is missing, which has just been reported.
        if not is_unavailable:
            yield self._all_reduce()
        if has_succeeded and self.task.config.device == "cuda" and self.task.processes > 1:
            yield self._transport(all_findings)
        if link := self.outcome.get("link"):
            yield link_check(link, self.for_whom)

    def _why_it_did_not_start(self) -> Check:
        if endings.is_refusal(self.reason):
            fix = "check account, partition, qos and gpu_request in the site file"
            return Check("job", False, self.reason, fix)
        if endings.NO_LOG in self.reason:
            return Check("study folder", False, self.reason, _FIX_STUDY_FOLDER)
        fix = "check modules and setup; if the nodes cannot run this Python, set launcher_python"
        return Check(f"set-up{self.for_whom}", False, self.reason, fix)

    def _software(self, findings: NodeFindings) -> Iterator[Check]:
        missing = findings["missing"]
        torch_release = tuple(int(number) for number in findings["torch"].split(".")[:2])
        yield Check(
            subject=f"torch{self.for_whom}",
            is_ok=torch_release >= OLDEST_TORCH,
            finding=f"{findings['torch']} in {findings['python']}",
            fix=_FIX_PYTHON,
        )
        yield Check(
            subject=f"torchvision{self.for_whom}",
            is_ok="torchvision" not in missing,
            finding=findings["torchvision"] or missing["torchvision"],
            fix="install the torchvision that goes with that torch",
        )
        for name in self.task.implementations:
            if package := IMPLEMENTATIONS[name].package:
                yield Check(
                    subject=name,
                    is_ok=name not in missing,
                    finding=missing.get(name, "installed"),
                    fix=_fix_for_missing(name, package, findings),
                    is_optional=True,
                )

    def _devices(self, findings: NodeFindings) -> Check:
        if self.task.config.device != "cuda":
            return Check("devices", True, "the site declares no GPUs, so runs use the CPU")
        if findings["built_for_gpus"]:
            fix = (
                "check gpu_request in the site file, "
                "and that the driver is new enough for this torch"
            )
        else:
            fix = "install a CUDA or ROCm build of torch"
        return Check(
            subject=f"devices on {findings['host']}{self.for_whom}",
            is_ok=bool(findings["gpus"]),
            finding=", ".join(findings["gpus"]) or "torch sees no GPU",
            fix=fix,
        )

    def _folders(self, findings: NodeFindings) -> Iterator[Check]:
        yield Check(
            subject=f"data on {findings['host']}",
            is_ok=findings["data"],
            finding=self.task.data_dir,
            fix="create it, or set data_dir to a folder that the compute nodes share",
            # A folder that does not exist here either matters only once a study needs files.
            is_optional=not Path(self.task.data_dir).exists(),
        )
        if self.site.scratch:
            yield Check(
                subject=f"scratch on {findings['host']}",
                is_ok=bool(findings["scratch"]),
                finding=self.site.scratch,
                fix="set `scratch` to a node-local folder; at some sites, gpu_request asks for one",
                is_optional=True,
            )

    def _all_reduce(self) -> Check:
        nodes = self.task.config.nodes
        where = f"{nodes} nodes" if nodes > 1 else "one node"
        return Check(
            subject=f"all-reduce on {where}{self.for_whom}",
            is_ok=self.outcome["status"] == "ok",
            finding=self.reason or self.outcome["all_reduce"],
            fix="set `interface` in the site file to one that joins the nodes; see `ip addr`",
        )

    def _transport(self, all_findings: list[NodeFindings]) -> Check:
        adapters = {adapter for findings in all_findings for adapter in findings["rdma_adapters"]}
        advice = transport_advice.judge(
            self.outcome.get("transport"),
            nodes=self.task.config.nodes,
            adapters=sorted(adapters),
            variables=self.outcome["variables"],
        )
        return Check(
            subject=f"transport{self.for_whom}",
            is_ok=not advice.fix,
            finding=advice.finding,
            fix=advice.fix,
            is_optional=not advice.is_fault,
        )


def link_check(link: LinkFindings, for_whom: str = "") -> Check:
    """The bandwidth between two nodes. It gives a warning if a faster interface is going unused."""
    finding = f"{_gigabits(link['all_reduce_rate'])} in an all-reduce"
    for interface, rate in link["tcp_rates"].items():
        finding += f"; {interface} {_gigabits(rate)} by TCP"
    fix = _fix_for_gloo(link) if link["backend"] == "gloo" else _fix_for_nccl(link)
    return Check(f"bandwidth{for_whom}", not fix, finding, fix, is_optional=True)


def _fix_for_gloo(link: LinkFindings) -> str:
    """Gloo needs TCP. One stream cannot fill a fast link, so the stated rates count as well."""
    measured = link["tcp_rates"]
    stated = {name: rate for name, rate in link["nominal_rates"].items() if name in measured}
    in_use = [name for name in link["in_use"] if name in measured]
    for rates in (measured, stated):
        if not in_use or not all(name in rates for name in in_use):
            continue
        fastest = max(rates, key=rates.__getitem__)
        ratio = rates[fastest] / max(rates[name] for name in in_use)
        is_no_slower = measured[fastest] >= max(measured[name] for name in in_use)
        if ratio >= FASTER_INTERFACE and is_no_slower:
            return (
                f"set `interface: {fastest}` in the site file; "
                f"it is {ratio:.1f} times as fast as {','.join(in_use)}, which is in use"
            )
    return ""


def _fix_for_nccl(link: LinkFindings) -> str:
    rates = [*link["tcp_rates"].items(), *link["nominal_rates"].items()]
    fastest, rate = max(rates, key=lambda pair: pair[1], default=("", 0.0))
    if link["all_reduce_rate"] >= LEAST_SHARE_OF_LINK * rate:
        return ""
    return (
        f"{link['backend']} seems not to use {fastest}, which carries {_gigabits(rate)}; check "
        "`interface` and the centre's network plug-in. `env: {NCCL_DEBUG: INFO}` logs the choice"
    )


def _gigabits(bytes_per_second: float) -> str:
    gigabits = bytes_per_second * 8 / 1e9
    return f"{gigabits:.3g} Gbit/s" if gigabits < 100 else f"{gigabits:,.0f} Gbit/s"


def _fix_for_missing(name: str, package: str, findings: NodeFindings) -> str:
    if package == "horovod" and findings["rocm"] and findings["gpus"]:
        return (
            f"leave {name} out of your studies, "
            "or give it a Python that has a patched Horovod under `environments`"
        )
    command = _install_command(IMPLEMENTATIONS[name].to_install or package, findings)
    return f"run {command}, or give {name} a Python under `environments`"


def _install_command(package: str, findings: NodeFindings) -> str:
    python = findings["python"]
    if package != "horovod":
        return f"{python} -m pip install {package}"
    # Horovod has to be compiled for the torch that it will run with.
    command = f"{python} {SHIPPED}/environments/build_horovod.py"
    return f"{command} --nccl" if findings["gpus"] else command
