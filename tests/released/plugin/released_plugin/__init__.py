"""Another author's package, written for ddlbench 0.1.0. Its imports must not be updated."""

from ddlbench.implementations.descriptions import Description
from ddlbench.planning.schedules import Rule

SUBCLASS = Description(
    "subclass",
    "extends Distributed",
    "released_plugin.trainers:Subclass",
    options=("accumulation", "checkpoint", "backend"),
)
SCRATCH = Description(
    "scratch", "extends Trainer", "released_plugin.trainers:Scratch", rule=Rule.SYNCHRONOUS
)
