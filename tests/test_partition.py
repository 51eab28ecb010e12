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
problems = st.builds(
    Problem,
    layers=st.lists(
        st.builds(LayerCost, st.integers(1, 20), *[amounts] * 5), min_size=1, max_size=6
    ),
    workers=st.integers(1, 6),
    workers_per_node=st.integers(1, 4),
    within=links,
    between=links,
    rule=st.sampled_from([rule for rule in Rule if rule is not Rule.SYNCHRONOUS]),
    microbatches=st.integers(1, 6),
    memory_limit=st.sampled_from([80, 150, 300, math.inf]),
)


def by_hand(p, layout):
    """The cost model of docs/implementations.md, a stage at a time. Infinite if it does not fit."""
    n, m, slowest = layout.stages, p.microbatches, 0
    if p.rule in (Rule.FLUSH, Rule.DOUBLE_BUFFERED) and n > m:
        return math.inf

    def nodes(ranks):
        return len({rank // p.workers_per_node for rank in ranks})

    for s in range(n):
        ranks, span = list(layout.ranks(s)), layout.layers(s, len(p.layers))
        own, r = p.layers[span.start : span.stop], len(ranks)
        weights = sum(layer.parameter_bytes for layer in own)
        versions = {Rule.STASH: n - s, Rule.DOUBLE_BUFFERED: 2}.get(p.rule, 1)
        held = {Rule.GPIPE: m, Rule.FLUSH: min(n - s, m)}.get(p.rule, n - s)
        if (
            weights * (versions + 2) + held * sum(x.activation_bytes for x in own) / r
            > p.memory_limit
        ):
            return math.inf
        link = p.between if nodes(ranks) > 1 else p.within
        seconds = sum(
            m * (x.forward_seconds + x.backward_seconds) / r + x.update_seconds for x in own
        )
        seconds += 2 * (r - 1) * (weights / r / link.bytes_per_second + link.latency_seconds)
        cuts = [(span.start, ranks[0] - 1)] * (s > 0) + [(span.stop, ranks[-1] + 1)] * (s < n - 1)
        for cut, neighbour in cuts:
            far = nodes([*ranks, neighbour]) > 1
            link, lanes = (p.between, nodes(ranks)) if far else (p.within, r)
            one_way = p.layers[cut - 1].output_bytes / lanes / link.bytes_per_second
            seconds = max(seconds, 2 * m * (one_way + link.latency_seconds))
        slowest = max(slowest, seconds)
    return slowest * ((m + n - 1) / m if p.rule in (Rule.GPIPE, Rule.FLUSH) else 1)


def every_layout(p):
    for cuts in range(min(p.workers, len(p.layers))):
        for ranks in combinations(range(1, p.workers), cuts):
            replicas = [b - a for a, b in pairwise([0, *ranks, p.workers])]
            for layers in combinations(range(1, len(p.layers)), cuts):
                yield Mesh(replicas, list(layers))


@settings(max_examples=400)
@given(problems, st.sampled_from(["auto", "equal", "fixed", "few replicas"]), st.randoms())
def test_it_equals_brute_force(problem, mode, random):
    layouts, options = list(every_layout(problem)), {}
    if mode == "equal":
        layouts, options = (
            [x for x in layouts if len(set(x.replicas)) == 1],
            {"equal_replicas": True},
        )
    elif mode == "few replicas":
        layouts, options = [x for x in layouts if max(x.replicas) <= 2], {"most_replicas": 2}
    elif mode == "fixed":
        options = {
            "replicas": random.choice(
                [x for x in layouts if x.stages <= problem.microbatches]
            ).replicas
        }
        layouts = [x for x in layouts if x.replicas == options["replicas"]]
    best = min((by_hand(problem, layout) for layout in layouts), default=math.inf)
    if math.isinf(best):
        with pytest.raises(Unsupported, match="no partition"):
            partition(problem, **options)
    else:
        found = partition(problem, **options)
        assert found in layouts
        assert by_hand(problem, found) == pytest.approx(best)


def test_the_answers_that_the_pipedream_paper_leads_one_to_expect():
    convolution, dense = LayerCost(1, 2, 0, 1, 10, 1), LayerCost(0.3, 0.7, 0, 1000, 1, 1)
    slow, fast = Link(0, 100), Link(0, 1e9)
    assert partition(Problem([convolution, dense], 4, 1, fast, slow, Rule.STASH)) == Mesh(
        [3, 1], [1]
    )
    assert partition(Problem([convolution] * 3, 4, 4, fast, slow, Rule.STASH)) == Mesh([4], [])
