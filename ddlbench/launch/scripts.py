"""The text of job scripts. Whatever a user wrote is quoted, except a site's own set-up lines."""

import re
import shlex
import sys
from functools import cache
from pathlib import Path

import jinja2

from ddlbench.core.resources import SHIPPED
from ddlbench.core.tasks import Task
from ddlbench.launch.jobs import Job
from ddlbench.study.environments import Environment
from ddlbench.study.sites import Site

REPORT_MINUTES = 15


def job_script(job: Job, folder: Path, worker: str) -> str:
    site, shape, first = job.site, job.resources, job.tasks[0]
    supervisor = [site.launcher_python or sys.executable, "-E", "-S", worker]
    # A shell function for each distinct way of starting ranks.
    launchers: dict[tuple[tuple[str, ...], str], str] = {}
    tasks = []
    for spec in job.tasks:
        own = site.environments.get(spec.config.implementation)
        command = shlex.join([*_srun(job, spec), *_python(site, own, spec, folder)])
        key = tuple(_set_up(own, site) if own else ()), command
        tasks.append((launchers.setdefault(key, f"launch{len(launchers) + 1}"), spec.path))
    unstage = None
    if site.scratch and any(spec.scratch for spec in job.tasks):
        once_a_node = f"srun --nodes={shape.nodes} --ntasks={shape.nodes} --ntasks-per-node=1"
        everywhere = [] if site.is_local else [*once_a_node.split(), "--export=ALL", "--overlap"]
        unstage = shlex.join([*everywhere, *supervisor, "unstage", site.scratch])
    options = {
        "nodes": shape.nodes,
        "ntasks": shape.processes,
        "ntasks-per-node": shape.processes_per_node,
        "cpus-per-task": None if job.core_masks(shape) else shape.cores_per_process,
        "nodelist": first.node,
        "time": job.minutes,
        "partition": job.partition and job.partition.name,
    }
    sbatch = (
        _sbatch(site, job.name, folder, options, shape.gpus_per_node)
        + ["--exclusive"] * job.is_exclusive
    )
    interface = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], site.interface)
    return _template("job").render(
        sbatch=[] if site.is_local else [*sbatch, *site.sbatch_options],
        setup=_exports(interface if site.interface else {}) + _set_up(site, site),
        folder=str(folder),
        supervisor=shlex.join(supervisor),
        launchers=launchers,
        tasks=tasks,
        unstage=unstage,
    )


def report_script(site: Site, folder: Path) -> str:
    """A partition of GPU nodes may refuse a job that asks for none."""
    gpus = int(bool(site.gpus_per_node and not site.report_partition))
    partition = site.report_partition or next((p.name for p in site.partition), None)
    minutes = min([REPORT_MINUTES, *(p.max_time // 60 for p in site.partition[:1] if p.max_time)])
    options = {"nodes": 1, "ntasks": 1, "time": int(minutes), "partition": partition}
    sbatch = _sbatch(site, "report", folder, options, gpus)
    return _template("report").render(
        sbatch=sbatch + site.sbatch_options * (not site.report_partition),
        folder=str(folder),
        python=sys.executable,
    )


def _sbatch(site: Site, name: str, folder: Path, options: dict, gpus: int) -> list[str]:
    options = options | {"account": site.account, "qos": site.qos}
    if site.memory_per_gpu and gpus:
        options["mem"] = f"{site.memory_per_gpu * gpus // 2**20}M"
    log = str(folder / "jobs" / name).replace("%", "%%").replace('"', '\\"')
    return [
        f"--job-name=ddlbench-{name}",
        *(f"--{option}={value}" for option, value in options.items() if value),
        # For the node, not the task: NCCL has to see its peers' devices.
        *([site.gpu_request.replace("{gpus}", str(gpus))] if gpus else []),
        f'--output="{log}.log"',
        "--open-mode=append",
        "--no-requeue",
    ]


def _srun(job: Job, spec: Task) -> list[str]:
    """srun is told its whole shape: what it inherits from the job depends on Slurm's release."""
    site, shape = job.site, spec.resources
    if site.is_local:
        return []
    cores = [f"--cpus-per-task={shape.cores_per_process}"]
    if masks := job.core_masks(shape):
        cores = [f"--cpu-bind=mask_cpu:{','.join(map(hex, masks))}"]
    elif isinstance(site.core_binding, str):
        cores.append(f"--cpu-bind={site.core_binding}")
    return [
        *("srun", f"--nodes={shape.nodes}", f"--ntasks={shape.processes}", *cores),
        *(f"--distribution=plane={shape.processes_per_node}", "--export=ALL", "--kill-on-bad-exit"),
        *(word for option in site.srun_options for word in shlex.split(option)),
    ]


def _python(site: Site, own: Environment | None, spec: Task, folder: Path) -> list[str]:
    chosen = own if own and own.names_a_python else site
    if chosen.conda:
        return [f"{chosen.conda}/bin/python"]
    if not chosen.image:
        return [chosen.python or sys.executable]
    command = shlex.split(site.container_command)
    if spec.config.device == "cuda" and not {"--nv", "--rocm"} & set(command):
        command.append("--nv")
    for path in dict.fromkeys([str(folder), *spec.outside_paths]):
        if path and Path(path).is_absolute():  # --mount takes CSV; --bind could not carry a comma
            path = path.replace('"', '""')
            command += ["--mount", f'type=bind,"source={path}","destination={path}"']
    return [*command, chosen.image, chosen.python or "python3"]


def _set_up(environment: Environment, site: Site) -> list[str]:
    """A step that fails ends the job: going on would measure some other software."""
    steps = []
    if environment.modules:
        steps.append("command -v module >/dev/null || . /etc/profile  # jobs get no login shell")
        if site.module_path:
            steps.append(f"module use {shlex.quote(site.module_path)}")
        steps.append(f"module load {shlex.join(environment.modules)} || exit 1")
    if environment.conda:
        prefix = shlex.quote(environment.conda)
        steps.append(f'export CONDA_PREFIX={prefix} PATH={prefix}/bin:"$PATH"')
        steps.append(f'for f in {prefix}/etc/conda/activate.d/*.sh; do [ -e "$f" ] && . "$f"; done')
    for line in environment.setup:
        steps.append(
            f"{{\n{line}\n}} || exit 1" if re.search("[\n#&;]", line) else f"{line} || exit 1"
        )
    return steps + _exports(environment.env)


def _exports(variables: dict) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quote"] = shlex.quote
    return environment.from_string((SHIPPED / "slurm" / f"{name}.sbatch.j2").read_text())
