"""The models, and cutting them into layers."""

import copy
import subprocess
import sys
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
from torch import nn

from ddlbench.core.data import Data, Model
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import split
from ddlbench.workloads import flops, models, usercode
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.inspection import inspect
from ddlbench.workloads.layers import Layers
from ddlbench.workloads.workload import Workload

#: Published counts on MNIST, on CIFAR-10, and at 224 pixels and above.
PARAMETERS = {
    "resnet18": (11_172_810, 11_173_962, 11_689_512),
    "resnet50": (23_519_690, 23_520_842, 25_557_032),
    "resnet152": (58_155_466, 58_156_618, 60_192_808),
    "vgg11": (9_224_458, 9_225_610, 132_863_336),
    "vgg16": (14_718_666, 14_719_818, 138_357_544),
    "mobilenetv2": (2_296_346, 2_296_922, 3_504_872),
}
COLUMN = {"mnist": 0, "cifar10": 1, "imagenet": 2, "highres": 2}
VECTORS = Data("arrays", [4], 4, 10, 10, "", "plain")
ON_VECTORS = Workload(Model("net"), VECTORS)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def skeleton(name, dataset):
    return Workload(Model(name), DATASETS[dataset]).skeleton()


def cut_into(layers, stages):
    return nn.Sequential(*(layers.stage(part) for part in split(range(len(layers)), stages)))


@pytest.mark.parametrize("dataset", COLUMN)
@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(name, dataset):
    assert count(skeleton(name, dataset)) == PARAMETERS[name][COLUMN[dataset]]


@pytest.mark.slow
@pytest.mark.parametrize("datasets", ["mnist", "cifar10", "imagenet highres"])
@pytest.mark.parametrize("name", PARAMETERS)
def test_stages_compose_to_the_uncut_model(name, datasets):
    """ImageNet and highres have the same model, so it is built once and cut for each."""
    workloads = [Workload(Model(name), DATASETS[dataset]) for dataset in datasets.split()]
    model = workloads[0].build(seed=0)
    # It is cut at the real size, but run on small images. These models take any size.
    channels, side, _ = workloads[0].data.shape
    x = torch.randn(2, channels, min(side, 64), min(side, 64))

    def output(module, training):
        torch.manual_seed(0)
        with torch.no_grad():
            return module.train(training)(x)

    for workload in workloads:
        layers = Layers(model, workload)
        halves, quarters = cut_into(layers, 2), cut_into(layers, 4)
        for training in (True, False):
            expected = output(model, training)
            assert torch.equal(output(halves, training), expected)
            assert torch.equal(output(quarters, training), expected)
        held = [entry for stage in quarters for entry in stage.state()]
        assert sorted(held) == sorted(model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["alexnet", "googlenet", "inception_v3", "vit_b_16", "efficientnet_b0", "resnet34", "vgg13_bn"],
)
def test_any_torchvision_classifier_can_be_cut(name):
    layers = inspect(Model(name), DATASETS["imagenet"]).layers
    assert isinstance(layers, Layers), layers
    assert len(layers) > 8
    output = cut_into(layers, 4).train()(torch.empty(2, 3, 224, 224, device="meta"))
    assert output.shape == (2, 1000)


def test_resnet20_has_about_the_published_size():
    assert round(count(skeleton("resnet20", "cifar10")), -4) == 270_000


@pytest.mark.parametrize(
    ("name", "data"),
    [("alexnet", DATASETS["cifar10"]), ("vit_b_16", DATASETS["highres"]), ("lenet", VECTORS)],
)
def test_a_model_that_cannot_take_the_input_is_refused(name, data):
    with pytest.raises(Unsupported, match=f"{name} (cannot take 3x|takes images)"):
        inspect(Model(name), data)


def test_the_summary_counts_flops_and_bytes():
    first, *_, last = layers = inspect(Model("lenet"), DATASETS["mnist"]).summary()
    assert first.flops == 2 * 16 * 24 * 24 * 5 * 5
    assert (first.kind, first.output_shape, first.parameters) == ("Conv2d", "16x24x24", 416)
    assert (last.flops, last.activation_bytes) == (2 * 128 * 10, 128 * 4)
    assert sum(layer.parameters for layer in layers) == 80_202


def test_the_summary_names_each_class_of_module_in_a_layer_once():
    layers = inspect(Model("gpt-tiny"), DATASETS["wikitext2"].in_sequences(4)).summary()
    assert [layer.kind for layer in layers[:3]] == ["Embedding", "", "LayerNorm Linear"]


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
def test_a_tiny_model_is_inspected_as_it_would_be_on_meta_tensors(monkeypatch, dataset):
    on_cpu = inspect(Model("lenet"), DATASETS[dataset])
    monkeypatch.setattr(flops, "is_small_and_simple", lambda *_: False)
    on_meta = inspect(Model("lenet"), DATASETS[dataset])
    assert (on_cpu.is_tiny, on_meta.is_tiny) == (True, False)
    assert on_cpu.model == on_meta.model
    assert on_cpu.summary() == on_meta.summary()


def test_a_large_model_is_never_allocated():
    module = inspect(Model("lenet"), DATASETS["highres"]).module
    assert all(parameter.is_meta for parameter in module.parameters())


INSPECT_LENET = """
import sys
from ddlbench.core.data import Model
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.inspection import inspect
inspect(Model("lenet"), DATASETS["mnist"]).summary()
sys.exit("torch._dynamo" in sys.modules)
"""


@pytest.mark.slow
def test_inspecting_a_tiny_model_does_not_import_torchs_compiler():
    subprocess.run([sys.executable, "-c", INSPECT_LENET], check=True)


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("seen", torch.zeros(()))
        self.steps, self.body = 0, forward

    def forward(self, x, unused_option=None):
        return self.body(self, x)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def branching(net, x):
    if x.sum() > 0:
        x = net.a(x)
    return net.b(x)


def frozen_start(net, x):
    with torch.no_grad():
        x = net.a(x)
    return net.b(x)


def counting(net, x):
    net.steps += 1
    return net.a(x) * net.steps


def buffered(net, x):
    net.seen.add_(1)
    return net.b(net.a(x))


Output = namedtuple("Output", "logits extra")
CUTTABLE = {
    "functional dropout": (lambda n, x: n.b(nn.functional.dropout(n.a(x), 0.5, n.training)), 3),
    "in place": (lambda n, x: n.b(n.a(x).relu_()), 2),
    "in place through a view": (lambda n, x: n.b(n.a(x).view(-1, 2, 2).mul_(2).flatten(1)), 3),
    "skip connection": (lambda n, x: n.c(n.b(n.a(x)) + x), 2),
    "shared weights": (lambda n, x: n.c(n.a(n.b(n.a(x)))), 2),
    "batch on another axis": (lambda n, x: n.b(n.a(x).t().tanh().t()), 3),
    "logits attribute": (lambda n, x: Output(n.b(n.a(x)), None), 2),
    "training only": (lambda n, x: n.c(n.b(n.a(x)) if n.training else n.a(x)), 2),
    "buffer update": (buffered, 2),
}


@pytest.mark.parametrize(("forward", "expected"), CUTTABLE.values(), ids=CUTTABLE)
def test_cutting_changes_neither_outputs_nor_gradients(forward, expected):
    model, x = Net(forward), torch.randn(5, 4)
    uncut, layers = copy.deepcopy(model), Layers(model, ON_VECTORS)
    assert len(layers) == expected
    for training in (True, False):
        torch.manual_seed(0)
        wanted = models.logits(uncut.train(training)(x))
        wanted.sum().backward()
        torch.manual_seed(0)
        chain = [(None, x)]
        for index in range(len(layers)):  # each input a leaf, as on a rank of its own
            leaf = chain[-1][1].detach().requires_grad_()
            chain.append((leaf, layers.stage(range(index, index + 1)).train(training)(leaf)))
        assert torch.equal(chain[-1][1], wanted)
        gradient = torch.ones_like(wanted)
        for leaf, output in reversed(chain[1:]):
            output.backward(gradient)
            gradient = leaf.grad
        torch.testing.assert_close(model.a.weight.grad, uncut.a.weight.grad)
    assert model.seen == uncut.seen


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (branching, r"test_models.py:\d+ `if x.sum\(\) > 0:`"),
        (frozen_start, "no_grad"),
        (lambda n, x: n.b(Reverse.apply(n.a(x))), "custom backward"),
        (counting, "assigns self.steps"),
        (lambda n, x: n.a(x) + torch.randn(4), "random numbers"),
    ],
)
def test_a_trace_that_would_change_the_model_is_refused(forward, reason):
    with pytest.raises(Unsupported, match=reason):
        Layers(Net(forward), ON_VECTORS)
    assert len(Layers(nn.Sequential(Net(forward), nn.ReLU(), nn.Linear(4, 4)), ON_VECTORS)) == 3


def own_model(folder, body):
    (folder / "own.py").write_text(f"import torch\nfrom torch import nn\n{body}")
    return Model("own", usercode.locate(f"{folder}/own.py:make"))


def test_unused_weights_are_frozen_and_lazy_ones_made(tmp_path):
    body = """
class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.used, self.spare = nn.LazyLinear(classes), nn.Linear(2, 2)
    def forward(self, x):
        return self.used(x)
make = lambda shape, classes: Net(classes)"""
    model = inspect(own_model(tmp_path, body), VECTORS).model
    built = Workload(model, VECTORS).build(seed=0)
    trained = [name for name, weight in built.named_parameters() if weight.requires_grad]
    assert trained == ["used.weight", "used.bias"]


def test_a_users_model_that_does_not_fit_the_data_is_refused(tmp_path):
    model = own_model(tmp_path, "make = lambda shape, classes: nn.Linear(4, 3)")
    with pytest.raises(Unsupported, match="not 4 logits"):
        inspect(model, VECTORS)
    with pytest.raises(Unsupported, match="cannot take 5 inputs"):
        inspect(model, replace(VECTORS, shape=[5]))


def test_editing_an_imported_neighbour_changes_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)  # This is Python's default.
    fingerprints = []
    for width in (5, 6):
        (tmp_path / "sizes.py").write_text(f"WIDTH = {width}")
        model = own_model(
            tmp_path, "from sizes import WIDTH\nmake = lambda s, c: nn.Linear(4, WIDTH)"
        )
        fingerprints.append(model.code.fingerprint)
        assert models.build(model, VECTORS, 0).out_features == width
    assert fingerprints[0] != fingerprints[1]
