"""The partitioner's time for ResNet-152 on 64 workers, choosing both cuts and replicas.

python benchmarks/partitioner.py

Layer times are taken from FLOP counts at 10 TFLOP/s: the search is what is timed, not the layers.
"""

import time

from ddlbench.advisor.partition import LayerCost, Link, Problem, partition
from ddlbench.core.data import Model
from ddlbench.core.schedules import Rule
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.inspection import inspect

BATCH = 2048
layers = [
    LayerCost(
        forward_seconds=BATCH * row.flops / 1e13,
        backward_seconds=2 * BATCH * row.flops / 1e13,
        update_seconds=0,
        parameter_bytes=4 * row.parameters,
        activation_bytes=BATCH * row.activation_bytes,
        output_bytes=BATCH * row.output_bytes,
    )
    for row in inspect(Model("resnet152"), DATASETS["imagenet"]).summary()
]
for gigabits in (1, 10, 100):
    problem = Problem(
        layers=layers,
        workers=64,
        workers_per_node=4,
        within=Link(latency_seconds=5e-6, bytes_per_second=1e11),
        between=Link(latency_seconds=2e-5, bytes_per_second=gigabits * 1e9 / 8),
        rule=Rule.STASH,
        memory_limit=80e9,
    )
    start = time.perf_counter()
    mesh = partition(problem)
    seconds = time.perf_counter() - start
    print(f"{len(layers)} layers, {gigabits} Gbit/s: {seconds:.2f} s (target 5 s); {mesh}")
