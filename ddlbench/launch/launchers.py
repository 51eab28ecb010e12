"""Describing a site by asking its launcher."""

from pathlib import Path

from ddlbench.core import snapshot
from ddlbench.launch import scripts
from ddlbench.launch.jobs import Job
from ddlbench.study import cluster, sites
from ddlbench.study.sites import Site


def describe_site(name: str, count_gpus: bool = True) -> Site:
    """The site's own keys, with what it leaves out filled in from the machine or the cluster."""
    return sites.load(name, count_gpus)


def job_script(job: Job, folder: Path) -> str:
    """The script that would be submitted for this job of the study in `folder`."""
    return scripts.job_script(job, folder, snapshot.path())


def node_states(site: Site) -> dict[str, bool]:
    """Whether each node is in service, by name. It is empty where runs cannot choose a node."""
    if site.is_local:
        return {}
    return {node.name: node.is_up for node in cluster.nodes(site.partition_names[:1])[1]}
