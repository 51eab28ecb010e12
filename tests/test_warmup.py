"""No first pass or first update of any stage lies in the timed window of any rank."""

from functools import cache

import made_up
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddlbench import Study
from ddlbench.analysis.sections import Analysis
from ddlbench.app.workflow import plan_study
from ddlbench.core.mesh import Mesh
from ddlbench.core.schedules import Op, Rule, one_f_one_b
from ddlbench.worker.training import drains

SAMPLES = 6


def is_clear(mesh, microbatches, warmup_steps, batches=12, strict=False):
    """Whether every rank's window opens after every rank's first update, however slow any rank is.

    It follows the real schedule, and tracks which first updates are known to have happened.
    """
    ranks = range(mesh.size)
    programs = [
        list(one_f_one_b(mesh.position(rank).stage, mesh.stages, batches, microbatches, strict))
        for rank in ranks
    ]

    def before(rank, op, index):
        return known(rank, programs[rank].index((op, index)) - 1)

    @cache
    def known(rank, place):
        if place < 0:
            return frozenset()
        op, index = programs[rank][place]
        stage = mesh.position(rank).stage
        found = known(rank, place - 1)
        if op is Op.FORWARD and stage > 0:
            for peer, _ in mesh.routes(rank, stage - 1, SAMPLES):
                found |= before(peer, Op.SEND_ACTIVATION, index)
        elif op is Op.BACKWARD and stage < mesh.stages - 1:
            for peer, _ in mesh.routes(rank, stage + 1, SAMPLES):
                found |= before(peer, Op.SEND_GRADIENT, index)
        elif op is Op.UPDATE:
            for peer in mesh.ranks(stage):
                found |= before(peer, Op.UPDATE, index)
            found |= {rank}
        return found

    def at_update(rank, number):
        return known(rank, programs[rank].index((Op.UPDATE, number * microbatches - 1)))

    # Going through the updates in order keeps the recursion shallow.
    history = [[at_update(rank, n) for rank in ranks] for n in range(1, warmup_steps + 1)]
    return bool(history) and all(found == set(ranks) for found in history[-1])


def planned(**keys):
    common = {"repeats": 1, "device": "cpu", "synthetic": True, "models": "lenet"}
    return plan_study(Study(**common | keys))


def warnings_of(plan):
    return [note for note in plan.notes if "warm-up" in note]


@given(st.lists(st.integers(1, 3), min_size=2, max_size=7), st.integers(0, 3), st.booleans())
def test_a_schedule_asks_for_just_enough(replicas, extra_microbatches, strict):
    mesh = Mesh(replicas)
    for rule, count in ((Rule.STASH, 1), (Rule.DOUBLE_BUFFERED, mesh.stages + extra_microbatches)):
        steps = rule.warmup_steps(mesh.stages, count)
        assert is_clear(mesh, count, steps, strict=strict)
        assert not is_clear(mesh, count, steps - 1, strict=strict)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"workers": 4}, 5),
        ({"workers": 5}, 6),
        ({"workers": 8}, 9),
        ({"workers": 8, "layout": "4-2-1-1"}, 5),
        ({"workers": 8, "layout": "3-2-1-1-1"}, 6),
        ({"workers": 8, "layout": "auto"}, 9),
        ({"workers": 8, "implementations": "pipedream-2bw"}, 8),
        ({"workers": 5, "epochs": 1}, 6),
        # Half of these eight steps would be too few.
        ({"workers": 5, "epochs": 1, "batch_size": 500}, 6),
    ],
)
def test_the_default_is_enough_and_grows_only_where_it_was_not(keys, expected):
    plan = planned(**{"implementations": "pipedream"} | keys)
    (config,) = [run.config for run in plan.runs]
    assert config.warmup_steps == expected and not warnings_of(plan)
    assert is_clear(Mesh(config.replicas or [1] * config.workers), config.passes, expected)


def test_synchronous_pipelines_keep_their_default():
    plan = planned(implementations="gpipe, gpipe-dist, pipedream-flush, ddp", workers=6)
    assert [run.config.warmup_steps for run in plan.runs] == [6, 6, 6, 5]


def test_a_drain_within_the_warm_up_makes_it_enough():
    keys = {"implementations": "pipedream", "workers": 5, "epochs": 2, "synthetic": False}
    plan = planned(**keys, evals_per_epoch=12)
    (run,) = plan.runs
    assert drains(run.config, run.data)[0] == run.config.warmup_steps == 5
    assert not warnings_of(plan)


def test_the_plan_warns_of_a_warm_up_that_is_too_short():
    keys = {"implementations": "pytorch, ddp, gpipe, pipedream-flush, pipedream", "workers": [2, 4]}
    assert not warnings_of(planned(**keys, warmup_steps=5))
    for steps, names in (
        (4, "pipedream"),
        (1, "pipedream-flush, pipedream"),
        (0, keys["implementations"]),
    ):
        (warning,) = warnings_of(planned(**keys, warmup_steps=steps))
        assert warning.startswith(f"WARNING: the warm-up is too short for {names}. ")
        assert "warmup_steps: 5 " in warning


def test_the_report_judges_the_warm_up_by_the_stages_that_ran(tmp_path):
    """Both had the released default. The partitioner gave one of them two stages."""
    made_up.add(tmp_path, "pipedream", 5, [100], {0: {"layout": "1-1-1-1-1"}}, layout="straight")
    made_up.add(tmp_path, "pipedream", 5, [90], {0: {"layout": "4-1"}}, layout="auto")
    analysis = Analysis(tmp_path)
    for section in (analysis.answer_in_words(), analysis.findings(with_answer=False)):
        assert "too short for pipedream (layout straight) on 5 workers. " in repr(section)
        assert "use warmup_steps: 6 or more" in repr(section)
    assert [row["note"] for row in analysis.figures()[1].rows] == ["warm-up too short", ""]
