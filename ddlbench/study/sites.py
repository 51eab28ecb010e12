"""Where a study runs: this machine, the Slurm cluster at hand, or one that a file describes."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ddlbench.core import spelling
from ddlbench.core.errors import InputError, unknown
from ddlbench.core.resources import shipped_yaml
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study import cluster, files
from ddlbench.study.environments import INTERPRETER_KEYS, Environment, Word, lines, program, word


def _duration(value: Any) -> float:
    if isinstance(value, str) and value.strip().isdigit():  # minutes to Slurm, seconds elsewhere
        raise ValueError(f'"{value}" needs a unit, as in {value}min')
    return spelling.seconds(value)


def _memory(value: Any) -> int:
    if (size := spelling.size(value)) < 2**24:
        raise ValueError(f'"{value}" is under 16 MiB; give it a unit, as in 80G')
    return size


def _options(value: Any) -> list[str]:
    options = [line.removeprefix("#SBATCH").strip() for v in lines(value) for line in v.split("\n")]
    for option in filter(None, options):
        if not shlex.split(option)[0].startswith("-"):
            raise ValueError(f'"{option}" is not an option; write it as --name=value')
        if re.match("--clusters|-M", option):
            raise ValueError("jobs on another cluster would be lost; set SLURM_CLUSTERS instead")
    return list(filter(None, options))


def _gpu_request(value: Any) -> str:
    if not re.fullmatch(r"-[^\n]*\{gpus\}[^\n]*", spelt := spelling.text(value)):
        raise ValueError(f'"{value}" must be an option with {{gpus}} in it: --gres=gpu:{{gpus}}')
    return spelt


def _binding(value: Any) -> str | list[list[int]]:
    """A value of srun's --cpu-bind, or the cores of each local rank."""
    if not isinstance(value, list):
        return word(value)
    ranks = []
    for cores in value:
        spelt = ",".join(map(str, cores)) if isinstance(cores, list) else spelling.text(cores)
        if not re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", spelt):
            raise ValueError(f'"{cores}" is not a range of cores, such as 49-55')
        ends = [[*map(int, part.split("-"))] for part in spelt.split(",")]
        ranks.append([core for end in ends for core in range(min(end), max(end) + 1)])
    return ranks


Count = Annotated[int, BeforeValidator(spelling.integer), Field(ge=1)]
Duration = Annotated[float, BeforeValidator(_duration), Field(ge=60)]
Amount = Annotated[float, BeforeValidator(spelling.decimal), Field(ge=0)]
Switch = Annotated[bool, BeforeValidator(spelling.boolean)]
Text = Annotated[str, BeforeValidator(spelling.text)]
Options = Annotated[list[str], BeforeValidator(_options)]


class Partition(files.Parameters):
    name: Word
    max_nodes: Count | None = None
    max_gpus: Count | None = None
    max_time: Duration | None = None
    default_time: Duration | None = None

    def holds(self, nodes: int, gpus: int) -> bool:
        return nodes <= (self.max_nodes or nodes) and gpus <= (self.max_gpus or gpus)


def _partitions(value: Any) -> list[Partition]:
    entries = value if isinstance(value, list) else [value]
    return [Partition(**(e if isinstance(e, dict) else {"name": e})) for e in entries]


def _environments(value: Any) -> dict[str, Environment]:
    if not isinstance(value, dict) or not all(isinstance(keys, dict) for keys in value.values()):
        raise ValueError("must be like {horovod: {python: /path/bin/python}}")
    implementation = spelling.choice("implementation", IMPLEMENTATIONS)
    return {implementation(name): Environment(**keys) for name, keys in value.items()}


class Site(Environment):
    """docs/sites.md explains each key."""

    name: Word = "slurm"
    extends: Text | None = None
    scheduler: Literal["slurm", "local"] = "slurm"
    account: Word | None = None
    needs_account: Switch = False
    partition: Annotated[list[Partition], BeforeValidator(_partitions)] = []
    doctor_partition: Word | None = None
    report_partition: Word | None = None
    qos: Word | None = None
    time_limit: Duration | None = None
    max_jobs: Count | None = None
    one_at_a_time: Switch = False

    nodes: Count | None = None
    cores_per_node: Count | None = None
    gpus_per_node: Annotated[int, BeforeValidator(spelling.integer), Field(ge=0)] | None = None
    gpu_request: Annotated[str, BeforeValidator(_gpu_request)] = "--gpus-per-node={gpus}"
    cores_per_gpu: Count | None = None
    memory_per_gpu: Annotated[int, BeforeValidator(_memory)] | None = None
    exclusive: Switch = False
    core_binding: Annotated[str | list[list[int]], BeforeValidator(_binding)] | None = None
    interface: Word | None = None
    sbatch_options: Options = []
    srun_options: Options = []

    module_path: Text | None = None
    container_command: Annotated[
        str, BeforeValidator(lambda v: shlex.join(shlex.split(str(v))))
    ] = "apptainer exec"
    environments: Annotated[dict[str, Environment], BeforeValidator(_environments)] = {}
    launcher_python: Annotated[str, BeforeValidator(program)] | None = None

    data_dir: Annotated[str, BeforeValidator(lambda value: str(spelling.path(value)))] | None = None
    scratch: Text | None = None
    price: Amount | None = None
    currency: Text | None = None
    billing_units: Amount | None = None

    @property
    def is_local(self) -> bool:
        return self.scheduler == "local"

    @property
    def is_one_machine(self) -> bool:
        """Whether all of a run's workers are on one node, however many they are."""
        return self.is_local

    @property
    def may_oversubscribe_cores(self) -> bool:
        return self.is_local

    @property
    def can_start_mpi(self) -> bool:
        return not self.is_local

    @property
    def partition_names(self) -> list[str]:
        return [name for partition in self.partition for name in partition.name.split(",")]

    def check_account(self) -> None:
        if self.needs_account and not self.account:
            mend = (
                f"write `extends: {self.extends or self.name}` and `account: NAME` in a site file"
            )
            raise InputError(f"site {self.name} needs an account; {mend}")


def load(name: str, count_gpus: bool = True) -> Site:
    site = _read(name, ())
    if site.is_local:
        import torch

        from ddlbench.worker.placement import usable_cores

        here = {
            "cores_per_node": len(usable_cores()),
            "gpus_per_node": torch.cuda.device_count() if count_gpus else 0,
        }
        return _filled(site, here).model_copy(update={"nodes": 1, "max_jobs": 1})
    usual: dict[str, Any] = {
        key: os.environ.get(f"SBATCH_{key.upper()}") for key in ("account", "qos", "partition")
    }
    site = _filled(site, dict(Site(**usual)))
    if site.cores_per_gpu and site.gpus_per_node:
        site = _filled(site, {"cores_per_node": site.cores_per_gpu * site.gpus_per_node})
    if not site.cores_per_node or site.gpus_per_node is None:
        site = _ask_slurm(site)
    longest = [partition.max_time or float("inf") for partition in site.partition]
    if site.time_limit and longest and site.time_limit > max(longest):
        most = f"{max(longest) / 60:,.0f} minutes"
        raise InputError(f"site {site.name}: time_limit is over the partition's limit of {most}")
    return site


def _filled(site: Site, values: dict[str, Any]) -> Site:
    """With these values wherever it has none."""
    blank = [key for key in values if getattr(site, key) in (None, [])]
    return site.model_copy(update={key: values[key] for key in blank})


def _read(name: str, children: tuple[Path, ...]) -> Site:
    if name in ("local", "slurm"):
        return Site(name=name, scheduler="local" if name == "local" else "slurm")
    shipped = shipped_yaml("slurm/sites")
    path = shipped.get(name, Path(name))
    if path in children:
        raise InputError(f"{path.name} extends itself")
    site = Site.from_values(files.read(path), path, path.parent)
    own = {key: getattr(site, key) for key in site.model_fields_set}
    own.setdefault("name", re.sub(r"[^\w.-]", "-", path.stem))
    if not site.extends:
        return site.model_copy(update=own)
    names, file = ["local", "slurm", *shipped], path.parent / Path(site.extends).expanduser()
    if not (base := spelling.match(site.extends, names)) and not file.is_file():
        raise InputError(f"{path.name}: extends: {unknown('site', site.extends, names)}")
    parent = _read(base or str(file.resolve()), (*children, path))
    if site.names_a_python:
        own |= {key: getattr(site, key) for key in INTERPRETER_KEYS}
    own |= {key: getattr(parent, key) | getattr(site, key) for key in ("env", "environments")}
    return parent.model_copy(update=own)


def _ask_slurm(site: Site) -> Site:
    """The partitions' sizes and limits, and what their smallest node has."""
    names, nodes = cluster.nodes(site.partition_names)
    known = {found["PartitionName"]: found for found in cluster.show("partition")}
    partitions = []
    for partition in site.partition or [Partition(name=names[0])]:
        found = known.get(partition.name, {})
        fields = {"max_nodes": "MaxNodes", "max_time": "MaxTime", "default_time": "DefaultTime"}
        limits = {
            k: getattr(partition, k) or cluster.limit(found.get(v)) for k, v in fields.items()
        }
        partitions.append(partition.model_copy(update=limits))
    sizes = {
        "nodes": len(nodes),
        "cores_per_node": min(node.cores for node in nodes),
        "gpus_per_node": min(node.gpus for node in nodes),
    }
    return _filled(site, sizes).model_copy(update={"partition": partitions})
