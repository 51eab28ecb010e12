"""Where a study runs: this machine, the Slurm cluster at hand, or one that a file describes."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ddlbench.errors import InputError
from ddlbench.resources import shipped_yaml
from ddlbench.study import files, spelling


def _word(value: Any) -> str:
    if not re.fullmatch(r"[\w.,:+@/-]+", spelt := spelling.text(value)):
        raise ValueError(f'"{value}" must be one word, with no spaces or quotes')
    return spelt


def _duration(value: Any) -> float:
    if spelling.text(value).isdigit():  # minutes to Slurm, but seconds everywhere else here
        raise ValueError(f'"{value}" needs a unit, as in {value}min')
    return spelling.seconds(value)


Word = Annotated[str, BeforeValidator(_word)]
Count = Annotated[int, BeforeValidator(spelling.integer), Field(ge=0)]
Lines = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Site(files.Parameters):
    """docs/sites.md explains each key."""

    name: Word = "slurm"
    account: Word | None = None
    partition: Word | None = None
    time_limit: Annotated[float, BeforeValidator(_duration), Field(ge=60)] | None = None
    nodes: Count | None = None
    cores_per_node: Count | None = None
    gpus_per_node: Count | None = None
    max_jobs: Annotated[Count, Field(ge=1)] | None = None
    setup: Lines = []
    sbatch_options: Lines = []
    data_dir: Annotated[str, BeforeValidator(lambda value: str(spelling.path(value)))] | None = None

    @property
    def is_local(self) -> bool:
        return self.name == "local"


def load(name: str) -> Site:
    if name == "local":
        import torch

        from ddlbench.worker.placement import usable_cores

        cores, gpus = len(usable_cores()), torch.cuda.device_count()
        return Site(name=name, nodes=1, cores_per_node=cores, gpus_per_node=gpus, max_jobs=1)
    site = Site()
    if name != "slurm":
        path = shipped_yaml("slurm/sites").get(name, Path(name))
        own_name = re.sub(r"[^\w.-]", "-", path.stem)
        site = Site.from_values({"name": own_name} | files.read(path), path, path.parent)
        if site.is_local:
            raise InputError(f'{path.name}: "local" means no Slurm; give the site another name')
    if site.cores_per_node and site.gpus_per_node is not None:
        return site
    return site.model_copy(update=_ask_slurm(site.partition) | site.model_dump(exclude_none=True))


def _ask_slurm(partition: str | None) -> dict[str, Any]:
    """The size of the partition, and what its smallest node has."""
    if not shutil.which("sinfo"):
        raise InputError("this site needs Slurm, and sinfo is not on PATH; use site: local")
    query = ["sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%c|%G"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise InputError(f"Slurm does not answer: {answer.stderr.strip().splitlines()[-1]}")
    rows = [line.split("|") for line in answer.stdout.splitlines() if line.count("|") == 3]
    wanted = partition.split(",") if partition else [p[:-1] for p, *_ in rows if p.endswith("*")]
    nodes = {node: (cores, gres) for p, node, cores, gres in rows if p.rstrip("*") in wanted}
    if not nodes:
        known = ", ".join(sorted({row[0].rstrip("*") for row in rows}))
        lacking = f'partition "{partition}"' if partition else "default partition"
        raise InputError(f"Slurm has no {lacking}; name one of {known} in a site file")
    return {
        "nodes": len(nodes),
        "cores_per_node": min(int(cores.rstrip("+")) for cores, _ in nodes.values()),
        "gpus_per_node": min(count_gpus(gres) for _, gres in nodes.values()),
    }


def count_gpus(gres: str) -> int:
    """Of a GRES string such as `gpu:a100:4(S:0-1),nvme:3500`."""
    entries = re.sub(r"\(.*?\)", "", gres).split(",")
    return sum(
        int(entry.split(":")[-1]) for entry in entries if re.fullmatch(r"gpu:(.*:)?\d+", entry)
    )
