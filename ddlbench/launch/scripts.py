"""The text of job scripts, which is filled into the templates in slurm/.

Whatever a user wrote is quoted, except for a site's `setup` lines, which are shell code.
"""

import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from ddlbench.core import snapshot
from ddlbench.core.resources import SHIPPED
from ddlbench.core.tasks import Task
from ddlbench.launch.jobs import Job
from ddlbench.launch.launcher import Launcher
from ddlbench.study.environments import PythonEnvironment
from ddlbench.study.sites import Site


@dataclass(frozen=True)
class _LaunchFunction:
    """A shell function that starts a task's ranks. Tasks that start alike share one."""

    #: The lines that set up an implementation's own environment.
    setup: tuple[str, ...]
    #: The command that starts a Python interpreter for each rank.
    command: str


def job_script(job: Job, folder: Path, launcher: Launcher) -> str:
    site = job.site
    # The supervisor needs only the standard library. With -E and -S, it ignores the variables and
    # packages that the site's set-up provides for the ranks' Python.
    supervisor = [site.launcher_python or sys.executable, "-E", "-S", snapshot.path()]
    function_names: dict[_LaunchFunction, str] = {}
    calls = []
    for task in job.tasks:
        function = _launch_function(job, task, folder, launcher)
        name = function_names.setdefault(function, f"launch{len(function_names) + 1}")
        calls.append(f"{name} {task.path}")
    unstage = None
    if site.scratch and job.uses_scratch:
        unstage = shlex.join([*launcher.node_starter(job), *supervisor, "unstage", site.scratch])
    return _template("job").render(
        launcher=launcher,
        header=launcher.job_header(job, folder),
        folder=str(folder),
        setup=_interface_lines(site) + _setup_lines(site, site.module_path),
        preamble=launcher.job_preamble(job),
        supervisor=shlex.join(supervisor),
        function_names=function_names,
        calls=calls,
        unstage=unstage,
    )


def report_script(site: Site, folder: Path, launcher: Launcher) -> str:
    return _template("report").render(
        header=launcher.report_header(site, folder), folder=str(folder), python=sys.executable
    )


def setup_and_python(site: Site, task: Task, *folders: Path) -> tuple[list[str], list[str]]:
    """For a script of one task: its lines of set-up, and the command of a Python that sees these
    folders."""
    environment = site.environments.get(task.config.implementation, PythonEnvironment())
    setup = _interface_lines(site) + _setup_lines(site, site.module_path)
    setup += _setup_lines(environment, site.module_path)
    return setup, _python(environment if environment.names_a_python else site, site, task, *folders)


def _launch_function(job: Job, task: Task, folder: Path, launcher: Launcher) -> _LaunchFunction:
    site = job.site
    environment = site.environments.get(task.config.implementation, PythonEnvironment())
    python = _python(environment if environment.names_a_python else site, site, task, folder)
    return _LaunchFunction(
        setup=tuple(_setup_lines(environment, site.module_path)),
        command=shlex.join([*launcher.rank_starter(job, task), *python]),
    )


def _python(environment: PythonEnvironment, site: Site, task: Task, *folders: Path) -> list[str]:
    """The command that starts this environment's interpreter."""
    if environment.conda:
        return [f"{environment.conda}/bin/python"]
    if environment.image:
        container = _container(site, task, *folders)
        return [*container, environment.image, environment.python or "python3"]
    return [environment.python or sys.executable]


def _container(site: Site, task: Task, *folders: Path) -> list[str]:
    """The site's container command, with the GPUs and the folders that the task needs."""
    command = shlex.split(site.container_command)
    sees_gpus = site.container_sees_gpus or "--nv" in command or "--rocm" in command
    if task.config.device == "cuda" and not sees_gpus:
        command.append("--nv")
    for path in dict.fromkeys([*map(str, folders), *task.outside_paths]):
        # `plan` prints its scripts with a placeholder for the folder, which is not a path.
        if Path(path).is_absolute():
            # --bind cannot carry a path that has a comma. --mount takes CSV, which can.
            escaped = path.replace('"', '""')
            command += ["--mount", f'type=bind,"source={escaped}","destination={escaped}"']
    return command


def _interface_lines(site: Site) -> list[str]:
    if not site.interface:
        return []
    return _exports({"GLOO_SOCKET_IFNAME": site.interface, "NCCL_SOCKET_IFNAME": site.interface})


def _setup_lines(environment: PythonEnvironment, module_path: str | None) -> list[str]:
    """A step that fails ends the script, because going on would measure some other software."""
    lines = []
    if environment.modules:
        lines.append("command -v module >/dev/null || . /etc/profile  # jobs get no login shell")
        if module_path:
            lines.append(f"module use {shlex.quote(module_path)}")
        lines.append(f"module load {shlex.join(environment.modules)} || exit 1")
    if environment.conda:
        prefix = shlex.quote(environment.conda)
        lines.append(f'export CONDA_PREFIX={prefix} PATH={prefix}/bin:"$PATH"')
        lines.append(f'for f in {prefix}/etc/conda/activate.d/*.sh; do [ -e "$f" ] && . "$f"; done')
    for code in environment.setup:
        # `||` cannot simply be appended to a comment, a background command or several commands.
        needs_braces = re.search("[\n#&;]", code)
        lines.append(f"{{\n{code}\n}} || exit 1" if needs_braces else f"{code} || exit 1")
    return lines + _exports(environment.env)


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


@cache
def _template(name: str) -> jinja2.Template:
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["quote"] = shlex.quote
    return jinja.from_string((SHIPPED / "slurm" / f"{name}.sbatch.j2").read_text())
