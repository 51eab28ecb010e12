"""`tensorflow` against torch and the oracle, on real ranks. This process never imports it."""

import pytest
import ranks
import tensorflow_ranks
from tensorflow_ranks import dropout_masks, error_in_its_precision, gradient_error, verify_model

pytestmark = [pytest.mark.slow, pytest.mark.needs("tensorflow")]

CASES = {}


def case(function, size=1, **arguments):
    name = " ".join([function.__name__, f"x{size}", *(f"{k}={v}" for k, v in arguments.items())])
    CASES[name] = ranks.case(function, size, {"implementation": "tensorflow", **arguments})
    return name


GRADIENTS = [
    case(gradient_error, model=model, shape=shape)
    for model, shape in [
        ("perceptron", [3, 4, 5]),
        ("without_statistics", [3, 4, 5]),
        ("everything", [3, 10, 14]),
        ("excited", [3, 7, 6]),
        ("lenet", [1, 28, 28]),
        ("lenet", [3, 12, 16]),
        ("resnet20", [3, 9, 8]),
        ("resnet50@224", [3, 40, 33]),
        ("vgg11_bn", [1, 28, 28]),
        ("narrow_vgg", [3, 28, 28]),
        ("narrow_vgg", [3, 64, 64]),
        ("mobilenetv2", [3, 16, 16]),
        ("mobilenetv2@224", [3, 40, 33]),
    ]
]
EVERY_KEY = {"optimizer": "adamw", "clip": 1, "accumulation": 2}
CORRECT = [
    case(verify_model, 1, model="small", momentum=0.0),
    case(verify_model, 1, model="small", compile=True, **EVERY_KEY),
    case(verify_model, 2, model="everything", **EVERY_KEY),
    case(verify_model, 2, model="everything", compile=True),
]
FAULTY = [
    case(verify_model, 2, model="perceptron", patch="averaged"),
    case(verify_model, 1, model="perceptron", patch="keras_momentum"),
]
#: The least and the most error of each. Without any, bf16 would not be in use.
ROUNDED = {
    case(error_in_its_precision): (0, 1e-4),
    case(error_in_its_precision, model="excited"): (0, 1e-4),
    case(error_in_its_precision, compile=True): (0, 1e-4),
    case(error_in_its_precision, precision="bf16"): (1e-4, 0.1),
}
DROPOUT = case(dropout_masks)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.run(CASES, tmp_path_factory.mktemp("ranks"), tensorflow_ranks.__file__)


@pytest.mark.parametrize("name", GRADIENTS)
def test_each_family_of_models_has_torchs_gradients(results, name):
    assert results[name] < 1e-9


@pytest.mark.parametrize("name", CORRECT)
def test_it_is_verified_in_fp64(results, name):
    verdict = results[name]
    assert verdict["verified"], verdict["reason"]
    assert (verdict["checked"], verdict["limit"]) == ("batches of 13 in fp64", 1e-9)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_caught(results, name):
    assert results[name]["verified"] is False
    assert results[name]["error"] > 1e-3


@pytest.mark.parametrize("name", ROUNDED)
def test_the_kernels_that_are_timed_make_torchs_step_too(results, name):
    least, most = ROUNDED[name]
    assert least <= results[name] < most


def test_dropout_has_its_rate_and_its_scale_and_draws_anew(results):
    masks = results[DROPOUT]
    assert masks["values"] == pytest.approx([0, 4 / 3])
    assert masks["dropped"] == pytest.approx(0.25, abs=0.005)
    assert masks["dropped_twice"] == pytest.approx(0.25**2, abs=0.003)
