"""What planning says about `tensorflow`. None of this needs TensorFlow itself."""

import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow_models
import torch
from helpers import write_study

from ddlbench import Study
from ddlbench.core.data import Model
from ddlbench.core.tasks import TorchProfilerTask
from ddlbench.implementations.tensorflow.program import Flatten
from ddlbench.implementations.tensorflow.translation import translate
from ddlbench.launch.launchers import describe_site
from ddlbench.study.plan import make_plan
from ddlbench.study.search_space import make_search_plan
from ddlbench.workloads import catalog
from ddlbench.workloads.workload import Workload

FILE = Path(tensorflow_models.__file__)
KEYS = {"implementations": "tensorflow", "device": "cpu", "batch_size": 8, "repeats": 1}


def refusal(**keys):
    plan = make_plan(Study(**KEYS | keys), describe_site("local"), None)
    (run,) = plan.runs
    return plan.unsupported.get(run.config.id)


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["mnist", "imagenet"])
def test_every_built_in_image_model_is_translated_with_no_transposing(dataset):
    names = [
        *catalog.LENETS,
        "resnet20",
        "resnet18",
        "resnet50",
        "vgg11",
        "vgg13_bn",
        "mobilenetv2",
    ]
    for name in names:
        workload = Workload(Model(name), catalog.DATASETS[dataset])
        with torch.device("meta"):
            model = workload.build(seed=0)
        translation = translate(model, workload)
        assert translation.training.output_shape == (workload.data.classes,)
        assert translation.layouts.keys() >= dict(model.named_parameters()).keys()
        operations = [step.operation for step in translation.training.steps]
        assert not any(it.transposes for it in operations if isinstance(it, Flatten)), name


@pytest.mark.parametrize(
    ("factory", "named"),
    [
        ("group_norm", "cannot translate GroupNorm (at 1)"),
        ("dilated", "Conv2d with dilation (at 1)"),
        ("reflecting", 'Conv2d with padding_mode="reflect"'),
        ("ceiling", "AvgPool2d with ceil_mode"),
        ("cumulative", "BatchNorm2d with momentum=None"),
        ("weight_norm", "ParametrizedConv2d"),
        ("forward_hook", "the forward hook of 1"),
        ("gradient_hook", "the hook on the gradient of 1.weight"),
        ("scaled_elu", "ELU with alpha=0.5"),
        ("rounded", "div with rounding_mode"),
        ("sine", "cannot translate sin (in 1)"),
        ("scaled_sum", "add with alpha"),
        ("detached", "cannot translate detach"),
        ("branching", "cannot be traced"),
        ("through_view", "changed in place through a view"),
    ],
)
def test_a_model_that_it_cannot_take_is_refused_by_name(factory, named):
    assert named in refusal(models=f"{FILE}:{factory}", datasets="cifar10", synthetic=True)


@pytest.mark.parametrize(
    ("factory", "named"),
    [
        ("smoothed", "CrossEntropyLoss with its own label_smoothing"),
        ("weighted", "CrossEntropyLoss with its own weight"),
        ("ignoring", "CrossEntropyLoss with its own ignore_index"),
        ("own_loss", "a loss of your own (focal)"),
    ],
)
def test_a_loss_that_it_cannot_take_is_refused_by_name(factory, named):
    assert named in refusal(models=f"{FILE}:small", datasets=f"{FILE}:{factory}")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"precision": "fp16"}, "use bf16"),
        ({"phase": "inference"}, "not for inference"),
        ({"models": "lstm", "datasets": "wikitext2", "sequence_length": 2}, "causal-lm"),
    ],
)
def test_a_key_that_it_cannot_take_is_refused_by_name(keys, named):
    assert named in refusal(**{"datasets": "mnist", "synthetic": True} | keys)


@pytest.mark.parametrize("implementation", ["pytorch", "tensorflow"])
def test_a_built_in_model_that_computes_its_widths_with_tensors_is_planned(implementation):
    keys = {"models": "regnet_x_400mf", "datasets": "cifar10", "synthetic": True}
    assert refusal(**keys, implementations=implementation) is None


def test_it_gets_no_run_under_torchs_profiler_and_the_plan_says_so():
    keys = KEYS | {"implementations": "pytorch, tensorflow", "datasets": "mnist", "synthetic": True}
    plan = make_plan(Study(**keys, profile=True), describe_site("local"), None)
    profiled = [it.config.implementation for it in plan.tasks if isinstance(it, TorchProfilerTask)]
    assert profiled == ["pytorch"]
    assert any("profile is ignored for tensorflow" in note for note in plan.notes)


def test_it_is_left_out_unless_it_is_named():
    assert "tensorflow" not in Study(implementations="all").implementations
    study = Study(datasets="mnist", synthetic=True, device="cpu", workers=2, budget="1h")
    searched = {
        it.config.implementation for it in make_search_plan(study, describe_site("local")).space
    }
    assert "ddp" in searched and "tensorflow" not in searched


@pytest.mark.slow
def test_planning_takes_a_users_model_without_importing_tensorflow(tmp_path):
    keys = KEYS | {"models": f"{FILE}:everything", "datasets": "cifar10", "synthetic": True}
    program = (
        "import sys; from ddlbench import Study; from ddlbench.study.plan import make_plan;"
        "from ddlbench.launch.launchers import describe_site;"
        "plan = make_plan(Study.load(sys.argv[1]), describe_site('local'), None);"
        "print(plan.unsupported, 'tensorflow' in sys.modules, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, write_study(tmp_path / "study.yaml", **keys)]
    assert subprocess.check_output(command, text=True).split() == ["{}", "False", "True"]
