"""Models that a trace cannot cut, or cuts badly. Each is compared with its uncut self."""

import copy
import textwrap
from itertools import combinations

import planned_runs
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from ddlbench import Study
from ddlbench.app import workflow
from ddlbench.core.data import Data, Model
from ddlbench.core.options import CUTTER
from ddlbench.workloads import blocks, dataflow, usercode
from ddlbench.workloads.block_layers import BlockLayers
from ddlbench.workloads.inspection import inspect
from ddlbench.workloads.workload import Workload

VECTORS = Data("noise", [6], 3, train=64, held_out=16, fingerprint="", recipe="plain")
UNET = """
    import torch
    from torch import nn

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    class UNet(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.down = nn.ModuleList([block(1, 2), block(2, 3), block(3, 4)])
            self.middle = block(4, 4)
            self.up = nn.ModuleList([block(8, 3), block(6, 2), block(4, 2)])
            self.head = nn.Conv2d(2, classes, 1)

        def forward(self, x):
            skips = []
            for down in self.down:
                skips.append(down(x))
                x = nn.functional.max_pool2d(skips[-1], 2)
            x = self.middle(x)
            for up in self.up:
                x = up(torch.cat([nn.functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
            return self.head(x)

    def unet(shape, classes):
        return UNet(classes)

    def masks():
        x = torch.randn(44, 1, 16, 16)
        samples = list(zip(x, (x[:, 0] > 0).long()))
        return samples[:33], samples[33:]
"""


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.blocks = nn.ModuleList(mlp() for _ in range(3))
        self.gain = nn.Parameter(torch.randn(6))
        self.head = nn.Linear(6, 3)
        self.body = forward

    def forward(self, x):
        return self.head(self.body(self, x))


def residual_in_the_parent(net, x):
    for block in net.blocks:
        x = x + block(x)
    return x


def changed_in_place(net, x):
    x = x.clone()
    for block in net.blocks:
        x = block(x)
        x *= 2
    return x


def weight_in_the_parent(net, x):
    x = x * net.gain
    for block in net.blocks:
        x = block(x) + net.gain
    return x


def scaled_before_its_block(net, x):
    x = net.blocks[0](x) * net.gain
    skip = x.exp()
    return net.blocks[2](net.blocks[1](x)) + skip


def shared_by_all_samples(net, x):
    bias = net.blocks[0](net.gain[None])
    return net.blocks[2](net.blocks[1](x) + bias) * bias


def samples_second(net, x):
    x = torch.stack([x, -x])
    for block in net.blocks:
        x = block(x)
    return x.prod(0)


def whole_numbers(net, x):
    order = net.blocks[0](x).argsort()
    return net.blocks[2](net.blocks[1](x)).gather(1, order)


def one_block_twice(net, x):
    return net.blocks[0](net.blocks[1](net.blocks[0](x)))


def stashed(net, x):
    def keep(module, inputs, output):
        net.hidden = output

    with net.blocks[0][1].register_forward_hook(keep):
        x = net.blocks[0](x)
    return net.blocks[2](net.blocks[1](x) + net.hidden)


def dropout_in_the_parent(net, x):
    mask = functional.dropout(torch.ones_like(x), 0.5, net.training)
    return net.blocks[2](net.blocks[1](net.blocks[0](x * mask)) * mask)


def asks_for_a_value(net, x):
    x = net.blocks[1](net.blocks[0](x))
    largest = float(x.detach().abs().max())
    return net.blocks[2](x) / largest


#: For each forward pass, the number of values of one sample at each of its cuts.
WIDTHS = {
    residual_in_the_parent: [6, 6, 6],
    changed_in_place: [6, 6, 6],
    weight_in_the_parent: [6, 6, 6],
    scaled_before_its_block: [6],
    shared_by_all_samples: [6, 12, 6],
    samples_second: [12, 12, 6],
    whole_numbers: [6, 12, 6],
    one_block_twice: [6, 6, 6],
    stashed: [6, 6],
    dropout_in_the_parent: [6, 6],
    asks_for_a_value: [6],
}


def gradients(model):
    return [torch.zeros_like(it) if it.grad is None else it.grad for it in model.parameters()]


def check_every_cutting(model, workload, x):
    """Each stage has a model of its own, in which the other stages' weights are gone."""
    count = len(BlockLayers(model, workload))
    model.eval()
    expected = model(x)
    expected.square().sum().backward()
    for cuts in [*combinations(range(1, count), 1), *list(combinations(range(1, count), 2))[:6]]:
        copies, sent, received = [], [], []
        for start, stop in zip([0, *cuts], [*cuts, count], strict=True):
            copies.append(copy.deepcopy(model))
            copies[-1].zero_grad()
            layers = BlockLayers(copies[-1], workload)
            stage = layers.stage(range(start, stop)).eval()
            layers.keep_only([stage], x.device)
            received.append(sent[-1].detach().requires_grad_() if sent else x)
            sent.append(stage(received[-1], x if stage.reads_inputs else None))
        torch.testing.assert_close(sent[-1], expected)
        sent[-1].square().sum().backward()
        for output, following in reversed(list(zip(sent, received[1:], strict=False))):
            output.backward(torch.zeros_like(output) if following.grad is None else following.grad)
        totals = [sum(parts) for parts in zip(*map(gradients, copies), strict=True)]
        torch.testing.assert_close(totals, gradients(model))


@pytest.mark.parametrize("forward", WIDTHS, ids=lambda it: it.__name__)
def test_only_what_must_cross_is_sent_and_the_gradients_stay_the_same(forward):
    torch.manual_seed(0)
    model, workload = Net(forward), Workload(Model("net"), VECTORS)
    layers = BlockLayers(model, workload)
    widths = [torch.Size(layers.boundary(it).shape).numel() for it in range(1, len(layers))]
    assert widths == WIDTHS[forward]
    vars(model).pop("hidden", None)
    if forward is not stashed:  # What it keeps cannot be copied.
        check_every_cutting(model, workload, torch.randn(5, 6))


@pytest.mark.slow
def test_timms_vit_is_cut_between_its_blocks():
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, embed_dim=12)
    images = Data("noise", [3, 32, 32], 1000, 64, 16, fingerprint="", recipe="plain")
    workload = Workload(Model("vit"), images)
    layers = BlockLayers(model, workload)
    names = [layers.name(index) for index in range(len(layers))]
    assert names == ["patch_embed", "blocks.0", "blocks.1", "norm", "head"]
    assert "cls_token" in layers.stage(range(1)).state()
    assert not layers.stage(range(2, 5)).reads_inputs
    check_every_cutting(model, workload, torch.randn(5, 3, 32, 32))


def test_blocks_are_found_inside_a_backbone_but_experts_are_not_blocks():
    class Expert(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x): ...

    class Block(Expert):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([Expert(), Expert()])

    class Backbone(Expert):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Block(), Block()])

    model = nn.ModuleDict({"backbone": Backbone(), "head": nn.Linear(2, 2)})
    assert blocks.blocks(model) == list(model["backbone"].layers)


def model_file(folder, source):
    (folder / "net.py").write_text(textwrap.dedent(source))
    return folder / "net.py"


DROPS_IN_THE_PARENT = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

        def forward(self, x):
            assert len(x) > 0
            mask = nn.functional.dropout(torch.ones_like(x), 0.5, self.training)
            for layer in self.layers[:2]:
                x = layer(x) * mask
            return self.layers[2](x)

    def net(shape, classes):
        return Net()
"""


def test_planning_notices_a_cut_that_computes_something_else(tmp_path, monkeypatch):
    model = Model("net", usercode.locate(f"{model_file(tmp_path, DROPS_IN_THE_PARENT)}:net"))
    assert len(inspect(model, VECTORS).layers) == 2
    # With this fault, a later stage would draw the mask again.
    value = dataflow._Value
    free = {"is_free": True, "is_repeatable": True}
    monkeypatch.setattr(
        dataflow,
        "_Value",
        lambda time, **it: value(time, **it | (free if time == -1 and "parents" in it else {})),
    )
    assert "computes something else" in inspect(model, VECTORS).cutters.layers(by_blocks=True)


@pytest.fixture
def unet(tmp_path):
    file = model_file(tmp_path, UNET)
    return {"models": f"{file}:unet", "datasets": f"{file}:masks", "batch_size": 8, "workers": 2}


def test_cuts_keep_counting_the_layers_of_a_trace(unet):
    def planned(implementation, **keys):
        (run,) = workflow.plan_study(
            Study(**unet, implementations=implementation, repeats=1, **keys)
        ).runs
        return run.model.is_cut_by_blocks, run.config.value_of(CUTTER)

    assert planned("pipedream") == (True, "blocks")
    assert planned("pipedream", cuts=[2]) == (False, None)
    assert planned("pipedream", cuts=[2], cutter="blocks") == (True, "blocks")
    assert planned("gpipe") == (False, None)


@pytest.mark.slow
def test_a_unet_is_cut_across_its_skip_connections(unet, tmp_path):
    pipelines = ["pipedream", "pipedream-2bw", "pipedream-flush", "gpipe-dist", "mesh"]
    keys = unet | {"cutter": "blocks", "steps": 2, "pipeline_parallel": 2}
    studies = {
        "two": keys | {"implementations": pipelines, "cuts": [3]},
        "2-1-1": keys
        | {"implementations": "pipedream", "workers": 4, "layout": "2-1-1", "cuts": [2, 5]},
    }
    outcomes = planned_runs.outcomes(studies, tmp_path)
    assert {name: it.get("verified") for name, it in outcomes.items()} == dict.fromkeys(
        outcomes, True
    )
    assert len(outcomes) == 6
