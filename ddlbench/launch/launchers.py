"""Describing a site by asking its launcher."""

from ddlbench.study import cluster, sites
from ddlbench.study.sites import Site


def describe_site(name: str) -> Site:
    """The site's own keys, with what it leaves out filled in from the machine or the cluster."""
    return sites.load(name)


def node_states(site: Site) -> dict[str, bool]:
    """Whether each node is in service, by name. It is empty where runs cannot choose a node."""
    if site.is_local:
        return {}
    return {node.name: node.is_up for node in cluster.nodes(site.partition_names[:1])[1]}
