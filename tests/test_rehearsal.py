"""What planning finds out about a user's model, and what it says before anything is submitted."""

import subprocess
import sys
from textwrap import dedent

import pytest
import torch
from helpers import write_study
from torch.utils.flop_counter import FlopCounterMode

from ddlbench import InputError, Study
from ddlbench.app.workflow import plan_study
from ddlbench.workloads.workload import Workload

#: Each test adds to this file, and may define any of its functions again.
COMMON = """\
import torch
from torch import nn
from torch.nn import functional as F

def points(count):
    x = torch.randn(count, 6)
    return list(zip(x, x[:, :3].argmax(1)))

def model(shape, classes):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, classes))

loss = metric = None

def data():
    return {"train": points(40), "held_out": points(21), "loss": loss, "metric": metric}
"""
KEYS = {"implementations": "ddp", "workers": 2, "device": "cpu", "batch_size": 8, "epochs": 1}


def keys_of(folder, source, **keys):
    file = folder / "mine.py"
    file.write_text(COMMON + dedent(source))
    return KEYS | {"models": f"{file}:model", "datasets": f"{file}:data"} | keys


def plan_of(folder, source, **keys):
    return plan_study(Study(**keys_of(folder, source, **keys)))


def refusals(plan):
    return {run.config.implementation: plan.unsupported.get(run.config.id) for run in plan.runs}


FAULTS = {
    "forward": """
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x).view(5, 5)  # fault
        def model(shape, classes):
            return Net(6, classes)
    """,
    "building": """
        def model(shape, classes):
            return nn.Linear(shape[1], classes)  # fault
    """,
    "loss": """
        def loss(output, labels):
            return F.mse_loss(output, labels[:, 4])  # fault
    """,
    "backward": """
        class Broken(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x + 0)
            @staticmethod
            def backward(context, gradient):
                return gradient * context.scale  # fault
        def loss(output, labels):
            return F.cross_entropy(output, labels)
        def model(shape, classes):
            net = nn.Linear(6, classes)
            net.register_forward_hook(lambda _, inputs, output: Broken.apply(output))
            return net
    """,
    "metric": """
        def metric(output, labels):
            return output.argmax(2) == labels  # fault
    """,
    "exit": """
        import sys
        sys.exit(0)  # fault
    """,
    "arguments": """
        import argparse
        arguments = argparse.ArgumentParser().parse_args()  # fault
    """,
}


@pytest.mark.parametrize("part", FAULTS)
def test_a_fault_is_reported_with_its_file_and_line(tmp_path, part):
    lines = (COMMON + dedent(FAULTS[part])).splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith("# fault")]
    with pytest.raises(InputError, match=f"mine.py:{number} ") as error:
        plan_of(tmp_path, FAULTS[part])
    assert ("__main__" in str(error.value)) == (part in ("exit", "arguments"))


@pytest.mark.parametrize(
    ("samples", "remedy"),
    [
        ("[(torch.ones(2 + n % 3, 6), n % 3) for n in range(40)]", "collate"),
        ("Stream()", r"list\(dataset\)"),
        ("torch.utils.data.DataLoader(points(40))", r"\.dataset"),
    ],
)
def test_data_that_cannot_be_batched_is_refused_with_the_way_round(tmp_path, samples, remedy):
    source = f"""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(points(40))
        def data():
            return {samples}, {samples}
    """
    with pytest.raises(InputError, match=remedy):
        plan_of(tmp_path, source)


def test_batch_norm_on_one_sample_is_unsupported(tmp_path):
    source = """
        def model(shape, classes):
            return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, classes))
    """
    plan = plan_of(tmp_path, source, accumulation=[2, 4], repeats=1)
    two, four = (plan.unsupported.get(run.config.id) for run in plan.runs)
    assert two is None
    assert "accumulation" in four


@pytest.mark.parametrize(
    ("expression", "weighting"),
    [
        ("F.cross_entropy(output, labels)", "samples"),
        ("F.cross_entropy(output, labels, reduction='none')", "samples"),
        ("F.cross_entropy(output, labels, reduction='sum')", "sum"),
        ("F.cross_entropy(output, labels, torch.tensor([1.0, 5, 2]))", "torch"),
        ("F.nll_loss(output.log_softmax(1), labels, ignore_index=1)", "torch"),
        ("F.cross_entropy(output[labels > 0], labels[labels > 0])", "torch"),
        ("(output[:, 0] * labels).sum(), labels.sum()", "pair"),
        ("(output[:, 0] * labels).sum() / labels.sum()", None),
        ("F.cross_entropy(output, labels).sqrt()", None),
        ("F.cross_entropy(output @ output.T, torch.arange(len(output)))", None),
    ],
)
def test_the_way_in_which_a_loss_adds_up_is_recognised(tmp_path, expression, weighting):
    plan = plan_of(tmp_path, f"def loss(output, labels): return {expression}")
    scoring = plan.runs[0].model.scoring
    assert (None if scoring.depends_on_split else scoring.weighting) == weighting
    assert any("how the batch is split" in note for note in plan.notes) == (weighting is None)


RARE = """
    def points(count):
        labels = torch.zeros(count * 100, dtype=torch.{dtype})
        labels[1234] = 1
        return list(zip(torch.randn(len(labels), 6), labels))
    def loss(output, labels):
        weights = 1 + 50 * labels
        return (weights * (output[:, 0] - labels).square()).sum() / weights.sum()
"""


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_rare_label_is_rehearsed_and_verified(tmp_path, dtype):
    run = plan_of(tmp_path, RARE.format(dtype=dtype)).runs[0]
    assert run.model.scoring.depends_on_split
    as_verified = Workload(run.model, run.data, with_rare_samples=True)
    assert as_verified.batches(tmp_path, size=8)[0][1].sum() == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("loss = lambda o, y: (F.cross_entropy(o, y), o.square().mean())", "only the loss"),
        ("loss = lambda o, y: (F.cross_entropy(o, y), o.detach().std())", "only the loss"),
        ("metric = lambda o, y: [(o.argmax(1) != k).float().mean() for k in (y, 0)]", "the score"),
        ("loss = lambda o, y: F.mse_loss(o[:, :1], y.float())", r"\(13, 1\) .* \(13,\)"),
        ("loss = nn.CrossEntropyLoss", r"CrossEntropyLoss\(\)"),
    ],
)
def test_a_loss_or_a_metric_that_would_be_misread_is_refused(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, source)


def test_a_tuple_of_plain_numbers_can_be_the_arguments(tmp_path):
    source = """
        class Ratings(nn.Embedding):
            def forward(self, user, item):
                return super().forward(user) * super().forward(item)
        def model(shape, classes):
            return Ratings(7, classes)
        def points(count):
            return [((index % 5, index % 7), index % 3) for index in range(count)]
    """
    run = plan_of(tmp_path, source).runs[0]
    workload = Workload(run.model, run.data)
    module = workload.build(seed=0)
    expected = module.weight[[0, 1, 2, 3, 4, 0]] * module.weight[:6]
    assert torch.equal(workload.forward(module, workload.example(6, "cpu")), expected)


def test_a_loss_may_penalise_the_weights_of_the_latest_model(tmp_path):
    source = """
        built = []
        def model(shape, classes):
            built.append(nn.Linear(6, classes))
            return built[-1]
        def loss(output, labels):
            return F.cross_entropy(output, labels) + built[-1].weight.abs().sum()
    """
    plan = plan_of(tmp_path, source)
    assert (plan.runs[0].data.metric, plan.notes, plan.unsupported) == ("accuracy", [], {})


def test_frozen_layers_take_no_flops_in_the_backward_pass(tmp_path):
    source = """
        def model(shape, classes):
            body = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 64))
            return nn.Sequential(body.requires_grad_(False), nn.Linear(64, classes))
    """
    run = plan_of(tmp_path, source).runs[0]
    module = Workload(run.model, run.data).build(seed=0)
    with FlopCounterMode(display=False) as counter:
        module(torch.randn(1, 6)).sum().backward()
    assert run.model.flops + run.model.backward_flops == counter.get_total_flops()
    assert run.model.backward_flops < run.model.flops / 10


LARGE = """
    def model(shape, classes):
        blocks = [nn.Sequential(nn.Linear(8192, 8192), nn.GELU()) for _ in range(105)]
        return nn.Sequential(nn.Linear(6, 8192), *blocks, nn.Linear(8192, classes))
"""
PLAN_WITHIN_LIMIT = """
import resource, sys
import torch
from ddlbench.app.cli import main
with open("/proc/self/statm") as sizes:
    limit = int(sizes.read().split()[0]) * resource.getpagesize() + 2**32
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sys.exit(main(["plan", "study.yaml"]))
"""


@pytest.mark.slow
def test_planning_does_not_allocate_a_model_of_seven_billion_weights(tmp_path):
    keys = keys_of(tmp_path, LARGE, implementations=["fsdp", "pipedream-flush"], repeats=1)
    write_study(tmp_path / "study.yaml", **keys)
    command = [sys.executable, "-c", PLAN_WITHIN_LIMIT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 runs (0 unsupported)" in done.stdout


def test_a_large_model_is_rehearsed_too(tmp_path):
    with pytest.raises(InputError, match=r"mine\.py:\d+ `return F\.mse_loss"):
        plan_of(tmp_path, dedent(LARGE) + dedent(FAULTS["loss"]))


@pytest.mark.parametrize(
    ("statement", "is_in_part"),
    [
        ("assert x.isfinite().all()", False),
        ("x = x if x.all() else -x", False),
        ("x.tolist()", True),
    ],
)
def test_a_large_model_that_looks_at_values_keeps_its_own_loss(tmp_path, statement, is_in_part):
    source = f"""
        class Net(nn.Sequential):
            def forward(self, x, labels):
                {statement}
                logits = super().forward(x)
                return {{"logits": logits, "loss": F.cross_entropy(logits, labels, ignore_index=0)}}
        def model(shape, classes):
            return Net(nn.Linear(6, 2**14), nn.Linear(2**14, 2**14), nn.Linear(2**14, classes))
        def data():
            samples = [{{"x": x, "labels": label}} for x, label in points(40)]
            return samples, samples
    """
    plan = plan_of(tmp_path, source)
    scoring = plan.runs[0].model.scoring
    assert (scoring.own_loss, scoring.weighting) == (True, "torch")
    assert any("only in part" in note for note in plan.notes) == is_in_part


def test_a_mixture_of_experts_is_refused_only_where_it_would_hang(tmp_path):
    source = """
        class Experts(nn.ModuleList):
            def forward(self, x):
                output = x.new_zeros(len(x), 3)
                for index, expert in enumerate(self):
                    if (chosen := x.argmax(1) == index).any():
                        output[chosen] = expert(x[chosen])
                return output
        def model(shape, classes):
            return Experts(nn.Sequential(nn.Linear(6, 3), nn.Tanh()) for _ in range(6))
    """
    reasons = refusals(plan_of(tmp_path, source, implementations=["ddp", "fsdp", "deepspeed"]))
    assert reasons.pop("ddp") is None
    assert all("the same layers" in reason for reason in reasons.values())
