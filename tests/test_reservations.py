"""What is said beside the figures: short windows, loaders' cores, NCCL's transport, and TF32."""

import made_up
import pytest

from ddlbench.analysis.compare import compare, text
from ddlbench.analysis.results import rows
from ddlbench.analysis.sections import Analysis

ON_GPUS = {"epochs": None, "evals_per_epoch": None, "target": None, "steps": 20, "device": "cuda"}


def add(folder, implementation, workers, rate, recorded=None, **settings):
    """Three repeats of a speed run, each timed for as long as its steps take at its rate."""
    settings = ON_GPUS | settings
    rates = [rate, rate * 1.001, rate * 0.999]
    samples = (settings["steps"] or 20) * settings.get("batch_size", 64)
    results = {n: {"timed_seconds": samples / it, **(recorded or {})} for n, it in enumerate(rates)}
    made_up.add(folder, implementation, workers, rates, results, **settings)


def compared(old, new):
    comparison = compare(old, new, 0.05)
    return comparison.verdicts, " ".join(" ".join(text.lines(comparison)).split())


# Short windows.


def test_a_short_window_is_flagged_everywhere_and_still_ranked(tmp_path):
    add(tmp_path, "pytorch", 1, 1200)
    add(tmp_path, "ddp", 2, 2000)
    flags = [row["short_window"] for row in rows(tmp_path)]
    # At 2,000 samples/s, 100 steps of 64 samples take 3.2 s.
    assert flags[:4] == [None, None, None, "timed for only 0.640 s; use steps: 100"]

    analysis = Analysis(tmp_path, public=True)
    assert (analysis.answers[0].verdict, analysis.answers[0].recommended.workers) == ("faster", 2)
    for section in (analysis.answer_in_words(), analysis.findings(False), analysis.findings()):
        assert repr(section).count("under a second for ddp on 2 workers, and as short as") == 1
        assert "use steps: 100." in repr(section)
    assert [row["note"] for row in analysis.figures()[1].rows] == ["", "timed for only 0.639 s"]
    assert "too short" in repr(analysis.scaling()[-1])


def test_the_answer_is_silent_about_a_short_window_that_it_does_not_rest_on(tmp_path):
    add(tmp_path, "pytorch", 1, 1200)
    add(tmp_path, "ddp", 2, 2000, {"oversubscribed": True})
    analysis = Analysis(tmp_path)
    assert "under a second" not in repr(analysis.answer_in_words())
    assert "under a second" in repr(analysis.findings(with_answer=False))


def test_a_convergence_run_is_not_told_to_add_steps_to_its_epochs(tmp_path):
    add(tmp_path, "pytorch", 1, 2000, steps=None, epochs=1)
    assert "train for longer, or make a speed run with" in rows(tmp_path)[0]["short_window"]


def test_a_table_of_answers_has_the_reservations_too(tmp_path):
    for batch in (16, 32, 64, 128, 256):
        add(tmp_path, "pytorch", 1, 1000, {"loader_cores": 8}, batch_size=batch)
    add(tmp_path, "ddp", 2, 1500, {"loader_cores": 16}, batch_size=256)
    (table,) = Analysis(tmp_path).answer_in_words()
    notes = [row["note"].partition(" 0.")[0] for row in table.rows]
    assert notes == ["timed for only", "timed for only", "", "", "unequal loader cores"]


def test_steps_that_follow_from_the_batch_size_do_not_break_up_its_chart(tmp_path):
    add(tmp_path, "pytorch", 1, 1000, batch_size=32, steps=500)
    add(tmp_path, "pytorch", 1, 2000, batch_size=256, steps=100)
    analysis = Analysis(tmp_path)
    (chart,) = analysis.batches()
    assert [row["x"] for row in chart.to_dict()["datasets"]["rows"]] == [32, 256]
    assert "steps" not in str(analysis.grid()[0].to_dict()["datasets"])
    assert "500" in repr(analysis.methods())

    add(tmp_path, "pytorch", 1, 2000, batch_size=256, steps=200)
    assert len({answer.title for answer in Analysis(tmp_path).answers}) == 3


def test_compare_matches_the_released_default_with_todays_and_names_the_short_window(tmp_path):
    add(tmp_path / "old", "pytorch", 1, 2000)
    add(tmp_path / "new", "pytorch", 1, 2001, steps=500)
    verdicts, shown = compared(tmp_path / "old", tmp_path / "new")
    assert verdicts == ["pass"] and "Changed: steps 20 to 500" in shown
    assert "caution: The timed window was under a second for the old runs, and" in shown


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ({"warmup_steps": 5}, {"warmup_steps": 6}, "pass"),
        ({"warmup_steps": 6}, {"warmup_steps": 7}, "regression"),
        ({"device": "cpu"}, {"device": "cpu", "steps": 500}, "regression"),
        ({}, {"steps": 500, "precision": "bf16"}, "regression"),
    ],
)
def test_compare_overlooks_only_what_a_new_default_may_have_changed(tmp_path, old, new, verdict):
    add(tmp_path / "old", "pipedream", 5, 100, layout="1-1-1-1-1", **old)
    add(tmp_path / "new", "pipedream", 5, 101, layout="1-1-1-1-1", **new)
    assert compared(tmp_path / "old", tmp_path / "new")[0] == [verdict]


# What the runs had to work with.


@pytest.mark.parametrize("cores", [8, 32])
def test_unequal_cores_for_decoding_are_stated_beside_the_rate_and_the_answer(tmp_path, cores):
    add(tmp_path, "ddp", 4, 400, {"loader_cores": 32})
    add(tmp_path, "pipedream", 4, 100, {"loader_cores": cores}, layout="1-1-1-1")
    analysis = Analysis(tmp_path, public=True)
    assert rows(tmp_path)[-1]["loader_cores"] == cores
    assert [row["loader cores"] for row in analysis.figures()[1].rows] == [32, cores]
    stated = "differed: 8 for pipedream on 4 workers; 32 for ddp on 4 workers."
    assert (stated in repr(analysis.answer_in_words())) == (cores == 8)
    assert ("different numbers of cores" in repr(analysis.scaling()[-1])) == (cores == 8)


@pytest.mark.parametrize("tcp", ["P2P, NET/Socket", "NET/Libfabric (tcp)"])
def test_tcp_is_a_finding_only_between_nodes(tmp_path, tcp):
    add(tmp_path, "ddp", 4, 100, {"transport": tcp}, workers_per_node=4)
    add(tmp_path, "ddp", 8, 200, {"transport": "P2P, NET/IB"}, workers_per_node=4)
    assert "TCP" not in repr(Analysis(tmp_path).findings())
    add(tmp_path, "fsdp", 8, 50, {"transport": tcp}, workers_per_node=4)
    assert rows(tmp_path)[3]["transport"] == "P2P, NET/IB"
    for public in (False, True):
        analysis = Analysis(tmp_path, public=public)
        assert "in 3 of 6 runs on several nodes: fsdp on 8 workers." in repr(analysis.findings())
        assert "P2P, NET/IB" in repr(analysis.figures())


def test_a_public_report_leaves_out_a_network_plug_ins_own_name(tmp_path):
    add(tmp_path, "ddp", 2, 100, {"transport": "SHM, NET/IBsecret, secret"})
    assert Analysis(tmp_path, public=True).stored_runs[0].outcome["transport"] == (
        "SHM, NET, (left out)"
    )


def test_utilisation_is_never_shown_without_what_it_counts(tmp_path):
    add(tmp_path, "pytorch", 1, 100)
    assert "utilisation" not in repr(Analysis(tmp_path).figures())
    add(tmp_path, "ddp", 2, 100, {"gpu_utilisation": 0.97, "power_watts": 250})
    table, note = Analysis(tmp_path).figures()[-2:]
    assert repr(table).split()[-4:] == ["ddp", "2", "97%", "250"]
    assert "NCCL's kernels while they only wait" in note.text


def test_the_tf32_that_was_in_effect_is_shown_and_splits_nothing(tmp_path):
    lost = {"status": "failed", "samples_per_second": None}
    results = {0: {"tf32": False}, 1: {"tf32": False}, 2: lost}
    made_up.add(tmp_path, "ddp", 2, [100, 101, 102], results, **ON_GPUS, tf32=True)
    add(tmp_path, "pytorch", 1, 100, tf32=True)  # An earlier version did not record it.
    shown = [(row["tf32"], row["asked_tf32"]) for row in rows(tmp_path)]
    assert shown[1:4] == [(False, True), (True, True), (True, True)]
    analysis = Analysis(tmp_path)
    (workload,) = analysis.tables.workloads
    assert [(row.finished, row.planned) for row in workload.configurations] == [(2, 3), (3, 3)]
    assert "tf32 False" in repr(analysis.methods())


def test_a_sweep_of_tf32_stays_two_workloads_on_a_device_without_it(tmp_path):
    for asked in (True, False):
        add(tmp_path, "pytorch", 1, 100, {"tf32": False}, tf32=asked)
    analysis = Analysis(tmp_path)
    assert len({answer.title for answer in analysis.answers}) == 2
    assert repr(analysis.findings()).count("asked for TF32, but it was not in effect") == 1


def test_compare_matches_sites_with_and_without_tf32_and_lists_the_difference(tmp_path):
    add(tmp_path / "old", "ddp", 2, 100, {"tf32": False, "transport": "NET/IB"}, tf32=True)
    add(tmp_path / "new", "ddp", 2, 101, {"tf32": True, "transport": "NET/Socket"}, tf32=True)
    verdicts, shown = compared(tmp_path / "old", tmp_path / "new")
    assert verdicts == ["pass"] and "transport NET/IB to NET/Socket tf32 False to True" in shown
