"""The partitioner's search, against trying every mesh."""

import math
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddlbench.advisor.partition import LayerCost, Link, Problem, partition
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.schedules import Rule

amounts = st.integers(0, 20)
links = st.builds(Link, st.sampled_from([0, 0.5]), st.sampled_from([0.5, 4, 100]))
layer_costs = st.builds(
    LayerCost,
    forward_seconds=st.integers(1, 20),
    backward_seconds=amounts,
    update_seconds=amounts,
    parameter_bytes=amounts,
    activation_bytes=amounts,
    output_bytes=amounts,
)
problems = st.builds(
    Problem,
    layers=st.lists(layer_costs, min_size=1, max_size=6),
    workers=st.integers(1, 6),
    workers_per_node=st.integers(1, 4),
    within=links,
    between=links,
    rule=st.sampled_from([rule for rule in Rule if rule is not Rule.SYNCHRONOUS]),
    microbatches=st.integers(1, 6),
    memory_limit=st.sampled_from([80, 150, 300, math.inf]),
)


def layers_of(problem, mesh, stage):
    return [problem.layers[index] for index in mesh.layers(stage, len(problem.layers))]


def stage_bytes(problem, mesh, stage):
    layers, depth = layers_of(problem, mesh, stage), mesh.stages - stage
    versions = {Rule.STASH: depth, Rule.DOUBLE_BUFFERED: 2}.get(problem.rule, 1)
    draining = {Rule.GPIPE: problem.microbatches, Rule.FLUSH: min(depth, problem.microbatches)}
    in_flight = draining.get(problem.rule, depth)
    weights = sum(layer.parameter_bytes for layer in layers)
    activations = sum(layer.activation_bytes for layer in layers)
    # Besides its versions, a weight has a gradient and a momentum.
    return weights * (versions + 2) + in_flight * activations / mesh.replicas[stage]


def stage_seconds(problem, mesh, stage):
    def node_count(ranks):
        return len({rank // problem.workers_per_node for rank in ranks})

    layers, ranks = layers_of(problem, mesh, stage), mesh.ranks(stage)
    replicas = len(ranks)
    seconds = 0
    for layer in layers:
        passes = problem.microbatches * (layer.forward_seconds + layer.backward_seconds)
        seconds += passes / replicas + layer.update_seconds
    link = problem.between if node_count(ranks) > 1 else problem.within
    part = sum(layer.parameter_bytes for layer in layers) / replicas
    seconds += 2 * (replicas - 1) * (part / link.bytes_per_second + link.latency_seconds)

    crossing_bytes_by_neighbour = {}
    if stage > 0:
        crossing_bytes_by_neighbour[ranks[0] - 1] = layers_of(problem, mesh, stage - 1)[
            -1
        ].output_bytes
    if stage < mesh.stages - 1:
        crossing_bytes_by_neighbour[ranks[-1] + 1] = layers[-1].output_bytes
    for neighbour, size in crossing_bytes_by_neighbour.items():
        if node_count([*ranks, neighbour]) > 1:
            link, senders = problem.between, node_count(ranks)
        else:
            link, senders = problem.within, replicas
        one_way = size / senders / link.bytes_per_second + link.latency_seconds
        seconds = max(seconds, 2 * problem.microbatches * one_way)
    return seconds


def step_seconds(problem, mesh):
    """The model of docs/implementations.md, one stage at a time. It is infinite if impossible."""
    stages, microbatches = range(mesh.stages), problem.microbatches
    if problem.rule in (Rule.FLUSH, Rule.DOUBLE_BUFFERED) and mesh.stages > microbatches:
        return math.inf
    if any(stage_bytes(problem, mesh, stage) > problem.memory_limit for stage in stages):
        return math.inf
    slowest = max(stage_seconds(problem, mesh, stage) for stage in stages)
    if problem.rule in (Rule.GPIPE, Rule.FLUSH):
        return slowest * (microbatches + mesh.stages - 1) / microbatches
    return slowest


def every_mesh(problem):
    workers, layer_count = problem.workers, len(problem.layers)
    for cut_count in range(min(workers, layer_count)):
        for first_ranks in combinations(range(1, workers), cut_count):
            replicas = [stop - start for start, stop in pairwise([0, *first_ranks, workers])]
            for cuts in combinations(range(1, layer_count), cut_count):
                yield Mesh(replicas, list(cuts))


@settings(max_examples=400)
@given(problems, st.sampled_from(["auto", "equal", "fixed", "few replicas"]), st.randoms())
def test_it_equals_brute_force(problem, mode, random):
    meshes = list(every_mesh(problem))
    options = {}
    if mode == "equal":
        options["equal_replicas"] = True
        meshes = [mesh for mesh in meshes if len(set(mesh.replicas)) == 1]
    elif mode == "few replicas":
        options["most_replicas"] = 2
        meshes = [mesh for mesh in meshes if max(mesh.replicas) <= 2]
    elif mode == "fixed":
        shallow = [mesh for mesh in meshes if mesh.stages <= problem.microbatches]
        options["replicas"] = random.choice(shallow).replicas
        meshes = [mesh for mesh in meshes if mesh.replicas == options["replicas"]]
    best = min((step_seconds(problem, mesh) for mesh in meshes), default=math.inf)
    if math.isinf(best):
        with pytest.raises(Unsupported, match="no partition"):
            partition(problem, **options)
    else:
        chosen = partition(problem, **options)
        assert chosen in meshes
        assert step_seconds(problem, chosen) == pytest.approx(best)


def test_the_answers_that_the_pipedream_paper_leads_one_to_expect():
    convolution = LayerCost(1, 2, 0, parameter_bytes=1, activation_bytes=10, output_bytes=1)
    dense = LayerCost(0.3, 0.7, 0, parameter_bytes=1000, activation_bytes=1, output_bytes=1)
    links = {"within": Link(0, 1e9), "between": Link(0, 100)}
    across_nodes = Problem([convolution, dense], 4, workers_per_node=1, rule=Rule.STASH, **links)
    assert partition(across_nodes) == Mesh([3, 1], [1])
    on_one_node = Problem([convolution] * 3, 4, workers_per_node=4, rule=Rule.STASH, **links)
    assert partition(on_one_node) == Mesh([4], [])
