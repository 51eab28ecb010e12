"""Under every implementation, each model gets the serial weights, or is told why it does not."""

import shutil

import planned_runs
import pytest
import reported_models
import torch
from helpers import ROOT, serial_weights, share_of_update
from planned_runs import NAMES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")]

EPOCHS = 3
SGD = {"lr": 0.2, "momentum": 0, "weight_decay": 0}
PIPELINES = ["gpipe", "gpipe-dist", "pipedream", "pipedream-2bw", "pipedream-flush"]
#: For each model, the implementations that refuse it, with a word of their reason.
REFUSALS = {
    "Siamese": {},
    "MovingAverage": {},
    "KeptPenalty": {"gpipe": "self.penalty"},
    "WeightNorm": {},
    "ComplexWeights": dict.fromkeys(["fsdp", "mesh", "deepspeed", "horovod"], "middle.weight"),
    "OddBuffers": {},
    "Forces": dict.fromkeys([*PIPELINES, "deepspeed"], "gradient"),
    "Reentrant": dict.fromkeys(PIPELINES, "reported_models.py:"),
    "Sparse": dict.fromkeys(["fsdp", "mesh", "deepspeed"], "sparse=False"),
    "ChangedView": {},
}
#: These two pass each batch through the model whole.
UNSPLIT = ("pytorch", "pipedream")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    home = tmp_path_factory.mktemp("reported")
    file = shutil.copy(ROOT / "tests" / "reported_models.py", home)
    keys = {"datasets": f"{file}:data", "batch_size": reported_models.TRAIN, "epochs": EPOCHS}
    keys |= {"cuts": [1], "microbatches": 2, "zero_stage": 3, **SGD}
    studies = {model: keys | {"models": f"{file}:{model}"} for model in REFUSALS}
    return planned_runs.outcomes(studies, home)


def error_of(outcome, model):
    def loss_of(module):
        x, labels = reported_models.samples(reported_models.TRAIN, 1)
        return reported_models.loss(module(x), labels)

    serial = serial_weights(getattr(reported_models, model), loss_of, EPOCHS, **SGD)
    return share_of_update(torch.load(outcome["weights"]), *serial)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("model", list(REFUSALS)[2:])
def test_it_has_the_serial_weights_or_is_refused_at_planning(outcomes, model, name):
    outcome = outcomes[f"{model} {name}"]
    if name in REFUSALS[model]:
        assert outcome["status"] == "unsupported"
        assert REFUSALS[model][name] in outcome["reason"]
    else:
        assert (outcome["status"], outcome.get("verified")) == ("ok", True), outcome["reason"]
        assert error_of(outcome, model) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_batch_norm_may_be_called_twice(outcomes, name):
    """Its groups are an allowed difference, so only an unsplit batch gives the serial weights."""
    outcome = outcomes[f"Siamese {name}"]
    assert outcome["verified"], outcome["reason"]
    assert (error_of(outcome, "Siamese") < 1e-5) == (name in UNSPLIT)


@pytest.mark.parametrize("name", NAMES)
def test_a_buffer_that_follows_the_batch_fails_where_the_batch_is_split(outcomes, name):
    outcome = outcomes[f"MovingAverage {name}"]
    assert outcome["verified"] == (name in UNSPLIT) == (error_of(outcome, "MovingAverage") < 1e-5)
    assert outcome["verified"] or "middle.centre" in outcome["reason"]
