"""`ddlbench proposal`, on invented runs that can be worked out by hand, and on real ones."""

import csv
import io
import json

import made_up
import pytest
from helpers import ROOT, benchmark, ddlbench, files_in, write_study
from user_scripts import script_keys

from ddlbench import InputError
from ddlbench.advisor.measurements import LayerCost
from ddlbench.analysis.sections import Analysis
from ddlbench.app.proposing import proposal_for
from ddlbench.core import records
from ddlbench.study import stored

SPEED = {"steps": 20, "epochs": None, "target": None, "evals_per_epoch": None}
#: MNIST has 60,000 samples, which make 937 whole batches of 64.
STEPS_PER_EPOCH = 937


def add(study, name, workers, rate, per_node=4, results=None, **settings):
    rates = [rate / 1.01, rate, rate * 1.01]
    per_node = min(workers, per_node)
    results = dict.fromkeys(range(3), results) if results else None
    made_up.add(study, name, workers, rates, results, workers_per_node=per_node, **SPEED | settings)


def on_site(study, **keys):
    site = write_study(study.parent / "local.yaml", gpus_per_node=4, cores_per_gpu=8, **keys)
    stored.save(study, stored.as_yaml({"site": str(site)}))


@pytest.fixture
def study(tmp_path):
    """Its efficiencies against 2 GPUs are 100%, 90%, 80% and 60%."""
    study = tmp_path / "study"
    for workers, rate in ((2, 200), (4, 360), (8, 640), (16, 960)):
        add(study, "ddp", workers, rate, device="cuda", results={"gpu_utilisation": 0.91})
        add(study, "fsdp", workers, rate / 2, device="cuda")
    on_site(study)
    return study


def table(study, **asked):
    return list(csv.DictReader(io.StringIO(proposal_for(study, **asked).to_csv())))


def column(rows, name):
    return [float(row[name]) if row[name] else None for row in rows]


def text(section):
    return "\n".join(map(str, section))


def test_the_figures_are_against_the_smallest_size(study):
    rows = table(study, epochs=90)
    assert ",".join(rows[0]).startswith("nodes,workers,step_seconds,speed_up,efficiency,device_h")
    assert column(rows, "nodes") == [1, 1, 2, 4]
    assert column(rows, "step_seconds") == pytest.approx([64 / 200, 64 / 360, 0.1, 64 / 960])
    assert column(rows, "speed_up") == pytest.approx([1, 1.8, 3.2, 4.8])
    assert column(rows, "efficiency") == pytest.approx([1, 0.9, 0.8, 0.6])
    assert column(rows, "device_hours")[2] == pytest.approx(8 * 90 * STEPS_PER_EPOCH * 0.1 / 3600)
    assert column(rows, "gpu_utilisation") == pytest.approx([0.91] * 4)


@pytest.mark.parametrize(
    ("threshold", "named"),
    [(None, "is 8 GPUs on 2 nodes"), ("55%", "is 16 GPUs"), (0.95, "is the smallest, 2 GPUs")],
)
def test_it_names_the_largest_size_that_keeps_the_threshold(study, threshold, named):
    assert named in text(proposal_for(study, epochs=1, threshold=threshold).summary())


def test_an_interval_that_includes_the_threshold_is_admitted(study):
    assert "includes 80%" in text(proposal_for(study, epochs=1, threshold="80%").summary())
    assert "includes" not in text(proposal_for(study, epochs=1).summary())


@pytest.mark.parametrize(
    ("site", "charged"),
    [
        ({}, [2, 4, 8, 16]),
        ({"exclusive": True}, [4, 4, 8, 16]),
        ({"sbatch_options": "--exclusive"}, [4, 4, 8, 16]),
        # Only the longer partition takes a whole training, and it gives out whole nodes.
        (
            {"partition": [{"name": "a", "max_time": "1h"}, {"name": "b", "exclusive": True}]},
            [4, 4, 8, 16],
        ),
    ],
)
def test_whole_nodes_are_charged_where_the_site_does(study, site, charged):
    on_site(study, price=2.5, currency="EUR", billing_units=60, **site)
    rows = table(study, epochs=90)
    assert column(rows, "charged_devices") == charged
    device_hours = charged[0] * 90 * STEPS_PER_EPOCH * 0.32 / 3600
    assert column(rows, "device_hours")[0] == pytest.approx(device_hours)
    assert column(rows, "cost")[0] == pytest.approx(2.5 * device_hours)
    assert column(rows, "billing_units")[0] == pytest.approx(60 * device_hours)
    assert column(rows, "efficiency") == pytest.approx([1, 0.9, 0.8, 0.6])


def test_without_its_site_file_the_charges_are_what_slurm_granted(tmp_path):
    study = tmp_path / "study"
    for workers in (1, 4):
        add(study, "ddp", workers, 100, device="cuda", results={"resources": {"gpus_on_node": "4"}})
    stored.save(study, f"site: {tmp_path}/gone.yaml\n")
    assert column(table(study, steps=10), "charged_devices") == [4, 4]
    assert "gone.yaml" in text(proposal_for(study, steps=10).costs())


def test_a_site_file_that_was_renamed_still_has_its_whole_nodes(study):
    on_site(study, name="other", exclusive=True, partition=[{"name": "a", "max_time": "1h"}])
    assert column(table(study, epochs=90), "charged_devices")[0] == 4
    assert "has to save checkpoints" in text(proposal_for(study, epochs=90).costs())


def test_weak_scaling_is_judged_by_samples_and_not_by_steps(tmp_path):
    for workers, rate in ((1, 100), (4, 320)):
        add(tmp_path, "ddp", workers, rate, per_node=1, scaling="weak", batch_size=50)
    rows = table(tmp_path, epochs=2)
    assert column(rows, "step_seconds") == pytest.approx([0.5, 0.625])
    assert column(rows, "efficiency") == pytest.approx([1, 0.8])
    assert column(rows, "hours") == pytest.approx([120_000 / 100 / 3600, 120_000 / 320 / 3600])
    assert proposal_for(tmp_path, epochs=2).checklist()[0].rows[1]["met"] == "NO"


def test_tokens_are_counted_as_the_runs_counted_them(tmp_path):
    for workers, rate in ((1, 100), (2, 160)):
        results = {number: {"tokens_per_second": 50 * rate} for number in range(2)}
        made_up.add(tmp_path, "ddp", workers, [rate] * 2, results, **SPEED)
    hours = column(table(tmp_path, tokens="3.6B"), "hours")
    assert hours == pytest.approx([200, 125])


def test_the_serial_program_stands_in_for_one_worker_even_if_it_is_the_fastest(tmp_path):
    add(tmp_path, "pytorch", 1, 300)
    add(tmp_path, "ddp", 2, 240)
    add(tmp_path, "fsdp", 2, 120)
    rows = table(tmp_path, epochs=1)
    assert [row["configuration"] for row in rows] == ["pytorch", "ddp"]
    assert column(rows, "efficiency") == pytest.approx([1, 0.4])


def test_another_configuration_can_be_chosen(study):
    specs = [records.read(it) for it in study.glob("runs/fsdp-w4-*/spec.json")]
    rows = table(study, epochs=1, config=specs[0]["config_id"][:8])
    assert {row["configuration"] for row in rows} == {"fsdp"} and len(rows) == 4


def test_a_size_that_is_not_ranked_is_no_evidence(study):
    add(study, "ddp", 32, 9000, device="cuda", results={"oversubscribed": True})
    made_up.add(
        study,
        "ddp",
        64,
        [1],
        {0: {"status": "out_of_memory"}},
        **SPEED,
        device="cuda",
        workers_per_node=4,
    )
    last = table(study, epochs=1)[-1]
    assert (last["workers"], last["efficiency"], last["device_hours"]) == ("32", "", "")
    assert last["note"] == "more workers than cores"
    proposal = proposal_for(study, epochs=1)
    assert "is 8 GPUs" in text(proposal.summary())
    assert "no row for 64 devices: out of memory" in text(proposal.measured())


def test_the_checklist_counts_nodes_and_not_devices(study):
    checklist = proposal_for(study, epochs=1).checklist()[0].rows
    assert [row["met"] for row in checklist] == ["yes", "yes", "NO", "yes", "yes", "NO"]
    assert checklist[2]["evidence"].startswith("88.9% on 2 nodes, 66.7% on 4 nodes, against 4 GPUs")


def test_predicted_sizes_stand_apart_and_carry_the_error_of_the_nearest_measured_one(tmp_path):
    """The profile predicts 640 samples/s for each worker, and the runs reach half of that."""
    for workers in (1, 2):
        add(tmp_path, "ddp", workers, 320 * workers, per_node=1)
    layer = LayerCost(
        forward_seconds=0.04,
        backward_seconds=0.06,
        update_seconds=0,
        parameter_bytes=8,
        activation_bytes=64,
        output_bytes=64,
    )
    made_up.profile(tmp_path, [layer])
    assert [row["source"] for row in table(tmp_path, epochs=1)] == ["measured"] * 2
    rows = table(tmp_path, epochs=1, workers="8,128")
    assert [row["source"] for row in rows] == ["measured", "measured", "predicted"]
    assert column(rows, "step_seconds")[2] == pytest.approx(0.025, rel=0.01)
    proposal = proposal_for(tmp_path, epochs=1, workers="8,128")
    assert "is 2 CPU workers" in text(proposal.summary())
    assert "predicted, but not measured" in text(proposal.summary())
    assert "~" in text(proposal.predicted())
    assert "~" not in text(proposal.measured() + proposal.costs() + proposal.checklist())
    assert "a batch of 64 cannot be shared" in text(proposal.measured())


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({}, "one of epochs, tokens or steps"),
        ({"epochs": 1, "steps": 5}, "one of epochs, tokens or steps"),
        ({"epochs": "-3"}, "must be above 0"),
        ({"epochs": "many"}, "epochs"),
        ({"tokens": "1B"}, "no count of tokens"),
        ({"epochs": 1, "threshold": "75"}, "write 75%"),
        ({"epochs": 1, "config": "zz"}, "no configuration with a finished run"),
    ],
)
def test_bad_requests_are_refused(study, asked, message):
    with pytest.raises(InputError, match=message):
        proposal_for(study, **asked)


def test_a_refused_command_writes_nothing(study):
    before = files_in(study)
    done = ddlbench("proposal", study, "--tokens", "1B")
    assert (done.returncode, files_in(study)) == (2, before)


@pytest.mark.slow
@pytest.mark.needs("slurm")
def test_the_command_on_three_node_counts_of_a_real_cluster(lab, workload, tmp_path):
    out = tmp_path / "out"
    keys = workload | {"site": str(lab / "site.yaml"), "workers_per_node": 1, "verify": False}
    runs = benchmark(out, **keys, implementations="ddp", workers=[1, 2, 3], steps=5)
    (out / "proposal.csv").write_text("my own")
    done = ddlbench("proposal", out, "--epochs", 100)
    assert done.returncode == 0, done.stderr
    assert (out / "proposal.csv").read_text() == "my own"
    with (out / "proposal.new.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert column(rows, "nodes") == [1, 2, 3]
    assert column(rows, "step_seconds") == pytest.approx([run["step_seconds"] for run in runs])
    page = (out / "proposal.html").read_text()
    assert "#SBATCH --nodes=" in page and "Efficiency against devices" in page
    assert "Predicted sizes" not in page
    assert "papermill" in json.loads((out / "notebooks" / "proposal.ipynb").read_text())["metadata"]


@pytest.mark.slow
def test_a_script_gets_one_from_the_samples_that_it_really_took(tmp_path):
    script = f"{ROOT}/examples/scripts/train_ddp.py --batch-size 8"
    keys = {"implementations": "script", "script": script, "workers": [1, 2], "device": "cpu"}
    runs = benchmark(tmp_path, fork=False, **keys, steps=10, repeats=1)
    rows = table(tmp_path, epochs=3)
    assert column(rows, "samples_per_step") == [8, 16]
    hours = [3 * run["samples_per_epoch"] / run["samples_per_second"] / 3600 for run in runs]
    assert column(rows, "hours") == pytest.approx(hours)
    assert "own script" in text(proposal_for(tmp_path, epochs=3).parallelisation())
    assert Analysis(tmp_path).pipelines() == []  # The study has no batch size to divide by.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batches", "flaw"),
    [
        ("itertools.repeat(DATA[:8])", "its batch is assumed"),
        ("epochs(DataLoader(DATA, 8, shuffle=True))", "may lack a DistributedSampler"),
    ],
)
def test_a_script_whose_input_is_in_doubt_is_no_sound_evidence(tmp_path, batches, flaw):
    body = f"model = join(); torch.manual_seed(RANK); train(model, {batches})"
    keys = script_keys(tmp_path, body) | {"workers": [1, 2], "batch_size": 16}
    benchmark(tmp_path / "out", **keys)
    proposal = proposal_for(tmp_path / "out", steps=100)
    assert flaw in text(proposal.summary())
    assert proposal.checklist()[0].rows[1]["met"] == "NO"
