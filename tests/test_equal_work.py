"""Every implementation, through the real launcher, against training loops written here."""

import json
import runpy

import numpy as np
import pytest
import torch
from helpers import HELD_OUT, TRAIN, benchmark
from torch.nn.functional import cross_entropy

from ddlbench import load_curves
from ddlbench.core.mesh import Share
from ddlbench.core.tasks import load_task
from ddlbench.workloads.batches import Batches

pytestmark = pytest.mark.slow
LR, MOMENTUM, DECAY, EPOCHS, BATCH = 0.1, 0.9, 0.01, 2, 10
STEPS = TRAIN // BATCH
# A batch of 10 does not divide among 3 workers.
SYNCHRONOUS = [("ddp", 3), ("horovod", 3), ("gpipe", 3), ("gpipe-dist", 2), ("pipedream-flush", 2)]
STALE = [("pipedream", 2), ("pipedream", 3), ("pipedream-2bw", 3)]
ALL = [("pytorch", 1), *SYNCHRONOUS, *STALE]


def cases(pairs):
    needs_horovod = pytest.mark.needs("horovod")
    return [
        pytest.param(name, workers, marks=needs_horovod if name == "horovod" else ())
        for name, workers in pairs
    ]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("equal")


@pytest.fixture(scope="module")
def runs(out, workload):
    left_out = [(name, n) for name, _ in ALL for n in (2, 3) if (name, n) not in ALL]
    table = benchmark(
        out,
        **workload,
        implementations=[name for name, _ in ALL],
        workers=[2, 3],
        exclude=[{"implementation": name, "workers": n} for name, n in left_out],
        epochs=EPOCHS,
        warmup_steps=2,
        target=0.5,
        lr=LR,
        momentum=MOMENTUM,
        weight_decay=DECAY,
        save_weights=True,
    )
    return {(row["implementation"], row["workers"]): row for row in table}


def weights(out, run):
    assert run["status"] == "ok", run["reason"]
    return torch.load(out / "runs" / run["run_id"] / "weights.pt")


def model_of(workload, run):
    factory = runpy.run_path(workload["models"].rpartition(":")[0])["mlp"]
    torch.manual_seed(run["seed"])
    return factory((6,), 3)


def serial(out, workload, run, delay):
    """SGD whose gradient is taken at weights `delay(layer)` updates old, within each epoch."""
    model, data = model_of(workload, run), load_task(out / "runs" / run["run_id"]).data
    batches = Batches(data, out, True, BATCH, Share(), run["seed"])
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=DECAY)
    for epoch in range(EPOCHS):
        past = []
        for step in range(STEPS):
            past.append({name: p.detach().clone() for name, p in model.named_parameters()})
            old = {
                n: past[max(step - delay(int(n[0])), 0)][n].clone().requires_grad_()
                for n in past[0]
            }
            x, y, _ = batches[epoch * STEPS + step]
            cross_entropy(torch.func.functional_call(model, old, x), y).backward()
            for name, parameter in model.named_parameters():
                parameter.grad = old[name].grad
            optimizer.step()
    return model.state_dict()


def test_the_baseline_is_plain_sgd(out, workload, runs):
    run = runs["pytorch", 1]
    expected = serial(out, workload, run, lambda layer: 0)
    torch.testing.assert_close(weights(out, run), expected, atol=1e-6, rtol=0)
    assert (expected["0.weight"] - model_of(workload, run)[0].weight).abs().max() > 0.05


@pytest.mark.parametrize(("name", "workers"), cases(SYNCHRONOUS))
def test_synchronous_implementations_end_with_the_baselines_weights(out, runs, name, workers):
    baseline, run = runs["pytorch", 1], runs[name, workers]
    torch.testing.assert_close(weights(out, run), weights(out, baseline), atol=1e-5, rtol=0)
    assert run["train_loss"] == pytest.approx(baseline["train_loss"], abs=1e-5)


@pytest.mark.parametrize(("name", "workers"), STALE)
def test_pipedream_follows_its_delayed_rule(out, workload, runs, name, workers):
    run = runs[name, workers]
    cuts = [int(cut) for cut in run["cuts"].split()]
    assert len(cuts) == workers - 1

    def delay(layer):
        return 1 if name == "pipedream-2bw" else sum(cut > layer for cut in cuts)

    trained = weights(out, run)
    torch.testing.assert_close(trained, serial(out, workload, run, delay), atol=1e-5, rtol=0)
    baseline = weights(out, runs["pytorch", 1])
    assert max((trained[key] - baseline[key]).abs().max() for key in trained) > 1e-3


@pytest.mark.parametrize(("name", "workers"), cases(ALL))
def test_evaluation_counts_each_sample_once(out, workload, runs, name, workers):
    run, data = runs[name, workers], np.load(workload["datasets"])
    model = model_of(workload, run)
    model.load_state_dict(weights(out, run))
    output = model(torch.from_numpy(data["x_test"])).detach()
    labels = torch.from_numpy(data["y_test"])
    assert run["eval_samples"] == HELD_OUT
    assert run["accuracy"] == int((output.argmax(1) == labels).sum()) / HELD_OUT
    assert run["eval_loss"] == pytest.approx(float(cross_entropy(output, labels)), abs=1e-5)


@pytest.mark.parametrize(("name", "workers"), cases(ALL))
def test_the_figures_follow_the_rules(out, runs, name, workers):
    run = runs[name, workers]
    assert run["verified"] is True
    assert run["samples"] == (EPOCHS * STEPS - 2) * BATCH
    assert run["samples_per_second"] == pytest.approx(run["samples"] / run["timed_seconds"])
    assert run["timed_seconds"] < run["training_seconds"]
    curve = load_curves(out).query("run_id == @run['run_id']")
    assert list(curve.step) == [STEPS, 2 * STEPS]
    assert run["seconds_to_target"] == curve[curve.accuracy >= 0.5].seconds.iloc[0]


def test_stages_count_the_bytes_that_cross_the_cut(runs):
    for name in ("pipedream", "gpipe-dist", "pipedream-flush"):
        run = runs[name, 2]
        forwards, backwards = map(int, run["stage_sent_bytes"].split())
        assert backwards == run["samples"] * 16 * 4
        # PipeDream's first stage had sent one batch ahead when the clock started.
        sent_early = BATCH * 16 * 4 if name == "pipedream" else 0
        assert forwards == backwards - sent_early
        for busy_seconds in run["stage_busy_seconds"].split():
            assert 0 < float(busy_seconds) < run["timed_seconds"]


def test_one_profile_serves_every_pipeline(out, runs):
    (profile,) = out.glob("profiles/*")
    assert json.loads((profile / "links.json").read_text())["within"]["bytes_per_second"] > 0
    layers = json.loads((profile / f"layers-{BATCH}.json").read_text())["layers"]
    assert [layer["parameter_bytes"] // 4 for layer in layers] == [112, 0, 272, 0, 51]
    assert [layer["output_bytes"] // (4 * BATCH) for layer in layers] == [16, 16, 16, 16, 3]
    assert all(layer["forward_seconds"] > 0 for layer in layers)
    assert len(list(out.glob("partitions/*.json"))) == 6
