"""Under every implementation, a run that is `ok` and verified has the serial program's weights.

The models, losses and settings are drawn from seeds. Each is planned as a user's would be. The
training set is one global batch, so the order of the samples does not matter, and a pipeline drains
after every update, so its weights are never stale.
"""

import random
import shutil

import generated_workloads as generated
import planned_runs
import pytest
import torch
from helpers import ROOT, serial_weights, share_of_update
from planned_runs import NAMES

pytestmark = pytest.mark.slow

SEEDS = range(18)
EPOCHS = 3
FILE = """
import generated_workloads

def model(shape, classes):
    return generated_workloads.model({features})

def data():
    return generated_workloads.data({features})
"""


def features_of(seed):
    """Taking some features in turn makes sure that each of them occurs."""
    draw = random.Random(seed)
    features = draw.sample(generated.MODEL_FEATURES, draw.randint(1, 3))
    features.append(generated.MODEL_FEATURES[seed % len(generated.MODEL_FEATURES)])
    features.append(generated.LOSSES[seed % len(generated.LOSSES)])
    if seed % 6 == 0:
        features.append(generated.SPLIT_DEPENDENT[seed // 6 % len(generated.SPLIT_DEPENDENT)])
    if "dice" in features:
        features.remove("default")
    return sorted(set(features))


def settings_of(seed):
    draw = random.Random(-seed)
    return {
        "lr": 0.2,
        "momentum": draw.choice([0, 0.9]),
        "weight_decay": draw.choice([0, 0.05]),
        "accumulation": draw.choice([1, 2, 3]),
        "microbatches": draw.choice([2, 3]),
        "zero_stage": draw.choice([0, 1, 2, 3]),
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By the seed and the implementation: what its run gave, or why planning refused it."""
    home = tmp_path_factory.mktemp("generated")
    shutil.copy(ROOT / "tests" / "generated_workloads.py", home)
    studies = {}
    for seed in SEEDS:
        file = home / f"workload{seed}.py"
        file.write_text(FILE.format(features=features_of(seed)))
        keys = {"models": f"{file}:model", "datasets": f"{file}:data", "cuts": [1 + seed % 2]}
        studies[seed] = keys | settings_of(seed) | {"batch_size": generated.TRAIN, "epochs": EPOCHS}
    return planned_runs.outcomes(studies, home)


def serial_training(seed):
    features, settings = features_of(seed), settings_of(seed)
    x, labels = generated.samples(generated.TRAIN, 1, features)

    def loss_of(model):
        loss = generated.loss(features, model(x.clone()), labels)
        return loss[0] / loss[1] if isinstance(loss, tuple) else loss

    optimizer = {key: settings[key] for key in ("lr", "momentum", "weight_decay")}
    return serial_weights(lambda: generated.model(features), loss_of, EPOCHS, **optimizer)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_verified_run_has_the_serial_weights(outcomes, seed, name):
    outcome, features = outcomes[f"{seed} {name}"], features_of(seed)
    if outcome["status"] == "unsupported":
        assert name not in ("pytorch", "ddp", "allreduce"), (features, outcome["reason"])
        return
    assert outcome["status"] == "ok", features
    error = share_of_update(torch.load(outcome["weights"]), *serial_training(seed))
    if outcome["verified"]:
        assert error < 1e-5, features
    else:
        assert set(features) & set(generated.SPLIT_DEPENDENT), (features, outcome["reason"])


@pytest.mark.parametrize("name", NAMES)
def test_each_implementation_verifies_many_of_them(outcomes, name):
    """Refusing everything would also satisfy the property."""
    verified = [seed for seed in SEEDS if outcomes[f"{seed} {name}"].get("verified")]
    assert len(verified) >= len(SEEDS) / 3


@pytest.mark.parametrize("feature", generated.SPLIT_DEPENDENT)
def test_an_update_that_depends_on_the_split_is_not_verified(outcomes, feature):
    seed = next(seed for seed in SEEDS if feature in features_of(seed))
    outcome = outcomes[f"{seed} ddp"]
    assert share_of_update(torch.load(outcome["weights"]), *serial_training(seed)) > 1e-4
    assert not outcome["verified"]
    assert "how the batch is split" in outcome["reason"]
