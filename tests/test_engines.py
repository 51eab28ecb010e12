"""ONNX Runtime and TensorRT: what they run, what they refuse, and the check of their outputs."""

import sys
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from engine_runs import Run
from helpers import HELD_OUT, TRAIN

from ddlbench.core.config import Config
from ddlbench.core.errors import Unavailable, Unsupported
from ddlbench.implementations.base import autocast, trainer_class
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, Description
from ddlbench.worker import heartbeat
from ddlbench.worker.output_errors import TOLERANCES, ChangedClasses, Errors

slow = pytest.mark.slow
with_library = pytest.mark.needs("onnxruntime")
OWN = """
import torch
from torch import nn

class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)

class Exported(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1.001 if torch.compiler.is_exporting() else 1)

class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))

def branching(shape, classes):
    return Branching(shape[0], classes)

def exported(shape, classes):
    return Exported(shape[0], classes)

def noisy(shape, classes):
    return Noisy(shape[0], classes)

class Pooling(nn.Module):
    '''It predicts the largest of the first three features, which is the label.'''

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4)[:, :3].clone())

    def forward(self, steps, mask):
        mean = (steps * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return {"logits": mean @ self.weight, "more": (mean, mask.sum(1))}

def pooling(shape, classes):
    return Pooling()

def sequences():
    generator = torch.Generator().manual_seed(0)
    steps = [torch.randn(2 + it * 7 % 23, 4, generator=generator) for it in range(51)]
    samples = [(it, int(it.mean(0)[:3].argmax())) for it in steps]

    def collate(batch):
        padded = nn.utils.rnn.pad_sequence([it for it, _ in batch], batch_first=True)
        inputs = {"steps": padded, "mask": padded.abs().sum(-1).gt(0).float()}
        return inputs, torch.tensor([label for _, label in batch])

    return {"train": samples[:40], "held_out": samples[40:], "collate": collate}
"""


def refusal(description, **keys):
    keys = {"phase": description.phases[0], "batch_size": 8, "microbatches": 1} | keys
    config = Config(implementation=description.name, workers=1, workers_per_node=1, **keys)
    return description.refusal(config)


def test_only_the_engines_take_int8_and_only_in_inference():
    plug_in = Description("mine", "", "mine:Mine", phases=("training", "inference"), fp16=True)
    accepted = {
        (description.name, phase, device)
        for description in [*IMPLEMENTATIONS.values(), plug_in]
        for phase in ("training", "inference")
        for device in ("cpu", "cuda")
        if not refusal(description, phase=phase, device=device, precision="int8")
    }
    assert accepted == {("onnxruntime", "inference", "cpu"), ("tensorrt", "inference", "cuda")}
    assert "mine has no int8" in refusal(plug_in, precision="int8")
    with pytest.raises(Unsupported, match="no int8"):
        autocast(Config(implementation="mine", workers=1, workers_per_node=1, precision="int8"))


@pytest.mark.parametrize(
    ("name", "keys", "reason"),
    [
        ("onnxruntime", {"precision": "bf16"}, "has no bf16; use fp32 or int8"),
        ("onnxruntime", {"precision": "fp16"}, "has no fp16"),
        ("onnxruntime", {"compile": True}, "cannot run a compiled model"),
        ("onnxruntime", {"phase": "training"}, "is not for training"),
        ("tensorrt", {"device": "cuda", "precision": "bf16"}, "has no bf16"),
        ("tensorrt", {"device": "cpu"}, "needs an NVIDIA GPU"),
    ],
)
def test_what_an_engine_cannot_really_do_is_refused(name, keys, reason):
    assert reason in refusal(IMPLEMENTATIONS[name], **keys)


def test_a_rank_that_is_building_an_engine_has_not_stalled(tmp_path):
    monitor = heartbeat.Monitor(tmp_path, stall_timeout=10)
    heartbeat.start(tmp_path, stall_timeout=10)
    try:
        with heartbeat.excused():
            assert not any(monitor.has_stalled(now) for now in range(1, 100))
        assert [monitor.has_stalled(now) for now in (100, 105, 120)] == [False, False, True]
    finally:
        heartbeat.start(tmp_path, stall_timeout=None)


# The rule.


def passes(precision, actual, expected):
    errors = Errors("the output")
    for ours, theirs in zip(actual.split(16), expected.split(16), strict=True):
        errors.add(ours, theirs)
    return errors.finding(TOLERANCES[precision]).excess <= 1


def test_rounding_passes_in_its_own_precision_and_faults_pass_in_none():
    logits = 3 * torch.randn(64, 10, generator=torch.Generator().manual_seed(0)) + torch.arange(10)
    step = (logits.max() - logits.min()) / 255
    rounded = {"fp16": logits.half().float(), "int8": (logits / step).round() * step}
    for precision, outputs in rounded.items():
        assert passes(precision, outputs, logits) and not passes("fp32", outputs, logits)
    constant = logits.mean(0).expand_as(logits)
    overflowed = logits.index_fill(0, torch.tensor([3]), torch.nan)
    for fault in (constant, overflowed, logits.roll(1, 0), logits.flip(1), logits / 2, 0 * logits):
        assert not any(passes(precision, fault, logits) for precision in TOLERANCES)


def test_int8_may_be_off_by_more_only_where_a_little_noise_does_as_much():
    outputs = 1 + 0.01 * torch.randn(64, 3, generator=torch.Generator().manual_seed(0))

    def off_by(share):
        errors = Errors("the output")
        errors.add(outputs * (1 + share), outputs)
        return errors

    def passes_beside(error, noise):
        return off_by(error).finding(TOLERANCES["int8"], off_by(noise)).excess <= 1

    assert passes_beside(0.15, noise=0.06)
    assert not passes_beside(0.15, noise=0.01) and not passes_beside(0.9, noise=0.8)


def test_masked_logits_do_not_hide_an_error():
    logits = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    for mask in (-1e9, -torch.inf):
        expected, wrong = (it.index_fill(1, torch.tensor([0]), mask) for it in (logits, -logits))
        assert passes("fp32", expected, expected)
        assert not passes("fp32", wrong, expected) and not passes("int8", wrong, expected)


def test_a_large_offset_does_not_hide_changed_predictions():
    logits = 4 * torch.eye(4).repeat(16, 1) - 100
    assert passes("int8", logits.roll(1, 1), logits)
    classes = ChangedClasses()
    classes.add(logits.roll(1, 1), logits)
    assert classes.finding().excess > 1


# The real library.


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    file = tmp_path_factory.mktemp("own") / "own.py"
    file.write_text(OWN)
    return file


@pytest.fixture(scope="module")
def in_fp32(tmp_path_factory, workload):
    return Run(tmp_path_factory.mktemp("fp32"), **workload, threads=2)


@slow
@with_library
def test_the_session_has_the_studys_threads_and_never_calls_torch(in_fp32, monkeypatch):
    engine, inputs = in_fp32.trainer, torch.randn(10, 6)
    expected = engine.module(inputs)
    monkeypatch.setattr(engine.module, "forward", None)
    batch = next(
        engine.setup.workload.batches(in_fp32.folder, 10).stream(
            1, [inputs.device], 0, inputs.dtype
        )
    )
    torch.testing.assert_close(engine.predict(replace(batch, inputs=inputs)), expected)
    session = engine._timed.session
    assert session._session.get_session_options().intra_op_num_threads == 2
    # This is the path that a GPU takes.
    (bound,) = session.run_bound({"input_0": inputs}, inputs.device)
    torch.testing.assert_close(bound, expected)


@slow
@with_library
@pytest.mark.parametrize("claims_gpu", [False, True])
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_missing_provider_is_never_replaced_by_the_cpu(in_fp32, monkeypatch, claims_gpu):
    """A build for GPUs lists its providers even where their libraries cannot be loaded."""
    from ddlbench.implementations.onnx_sessions import CPU, CUDA, TENSORRT, onnxruntime

    if CUDA in onnxruntime.get_available_providers():
        pytest.skip("this is a build for GPUs")
    if claims_gpu:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr("ddlbench.implementations.gpu_tuning.tf32_in_effect", lambda _: True)
    world = replace(in_fp32.setup.world, devices=[torch.device("cuda:0")])
    for name, provider in {"onnxruntime": CUDA, "tensorrt": TENSORRT}.items():
        reason = (
            f"{provider} did not load" if claims_gpu else f"no {provider}; install onnxruntime-g"
        )
        with pytest.raises(Unavailable, match=reason):
            trainer_class(name)(replace(in_fp32.setup, world=world))
    sys.modules.pop("ddlbench.implementations.tensorrt", None)


@slow
@with_library
def test_a_provider_that_loads_but_takes_no_operator_is_refused(in_fp32, tmp_path):
    """Every build for Linux has Azure's provider, which runs nothing and here contacts nobody."""
    from ddlbench.implementations import onnx_export, onnx_sessions

    provider = "AzureExecutionProvider"
    if provider not in onnx_sessions.onnxruntime.get_available_providers():
        pytest.skip("this build has only the CPU's provider")
    setup = in_fp32.setup
    graph = onnx_export.export(setup.model, setup.workload, torch.ones(2, 6), tmp_path / "m.onnx")
    with pytest.raises(Unsupported, match=r"cannot run all of it.*fallback to CPU"):
        onnx_sessions.Session(graph.file, onnx_sessions.session_options(1), provider, {})


@slow
@with_library
def test_a_branch_on_the_data_is_refused_and_leaves_no_files(tmp_path, own, workload, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with pytest.raises(Unsupported, match=r"does not export to ONNX.*values of its data"):
        Run(tmp_path / "out", **workload | {"models": f"{own}:branching"})
    assert list((tmp_path / "temporary").glob("ddlbench-onnx-*")) == []


@slow
@with_library
@pytest.mark.parametrize(
    ("factory", "verified", "reason"),
    [("exported", False, "off from torch's by 0.001"), ("noisy", None, "draws random numbers")],
)
def test_other_outputs_than_torchs_do_not_pass(tmp_path, own, workload, factory, verified, reason):
    verdict = Run(tmp_path, **workload | {"models": f"{own}:{factory}"}).verdict()
    assert verdict["verified"] is verified and reason in verdict["reason"]


@slow
@with_library
def test_dicts_of_sequences_whose_lengths_differ(tmp_path, own):
    run = Run(tmp_path, models=f"{own}:pooling", datasets=f"{own}:sequences", batch_size=5)
    scores = run.scores()
    assert (scores["accuracy"], scores["eval_samples"]) == (1, 11)
    verdict = run.verdict(scores)
    assert (verdict["verified"], verdict["tensors"]) == (True, 3)


@slow
@with_library
def test_int8_passes_with_random_weights_unless_its_calibration_is_broken(tmp_path, monkeypatch):
    from ddlbench.implementations import onnx_int8

    keys = {"models": "lenet", "datasets": "mnist", "synthetic": True, "precision": "int8"}
    healthy = Run(tmp_path / "healthy", **keys)
    verdict = healthy.verdict()
    assert verdict["verified"] and "lossy" in verdict["reason"] and verdict["error"] > 1e-3
    assert healthy.trainer.engine_figures()["int8_share"] == 1
    assert healthy.scores() == {"score_reason": "the data is synthetic"}

    quantise = onnx_int8.quantise

    def on_wrong_scale(source, feeds, *others):
        scaled = ({name: it / 255 for name, it in feed.items()} for feed in feeds)
        return quantise(source, scaled, *others)

    monkeypatch.setattr(onnx_int8, "quantise", on_wrong_scale)
    assert Run(tmp_path / "broken", **keys).verdict()["verified"] is False


@slow
@with_library
def test_calibration_sees_only_training_samples(tmp_path, workload, monkeypatch):
    from ddlbench.implementations import onnx_int8

    quantise, seen = onnx_int8.quantise, set()

    def watched(source, feeds, *others):
        feeds = list(feeds)
        seen.update(row.tobytes() for feed in feeds for row in feed["input_0"])
        return quantise(source, iter(feeds), *others)

    monkeypatch.setattr(onnx_int8, "quantise", watched)
    run = Run(tmp_path, **workload, precision="int8")
    held_out = run.setup.workload.batches(tmp_path, HELD_OUT, training=False)
    run.trainer.predict(next(held_out.stream(1, [torch.device("cpu")], 0, torch.float32)))
    training = {row.tobytes() for row in np.load(workload["datasets"])["x_train"]}
    assert seen <= training and len(seen) > TRAIN - 10


@slow
@with_library
def test_tensorrts_graph_is_symmetric_and_has_float_biases(in_fp32, tmp_path):
    import onnx

    from ddlbench.implementations import onnx_export, onnx_int8, onnx_sessions

    setup, inputs = in_fp32.setup, torch.rand(8, 6)
    graph = onnx_export.export(setup.model, setup.workload, inputs, tmp_path / "m.onnx")
    file = onnx_int8.quantise(graph.file, iter([{"input_0": inputs.numpy()}]), 1, for_tensorrt=True)
    assert (onnx_int8.share_quantised(graph.file), onnx_int8.share_quantised(file)) == (0, 1)
    assert onnx_int8.share_in_integers(file) == 0  # Q/DQ pairs alone are no integer arithmetic.
    quantised = onnx.load(file).graph
    constants = {it.name: onnx.numpy_helper.to_array(it) for it in quantised.initializer}
    zero_points = [constants[it.input[2]] for it in quantised.node if "uantizeLinear" in it.op_type]
    assert zero_points and all(it.dtype == np.int8 and not it.any() for it in zero_points)
    session = onnx_sessions.Session(file, onnx_sessions.session_options(1), onnx_sessions.CPU, {})
    (outputs,) = session.run({"input_0": inputs})
    torch.testing.assert_close(outputs, setup.model(inputs), atol=0.02, rtol=0)


@slow
@with_library
def test_a_pretrained_language_model_has_transformers_own_perplexity(tmp_path):
    transformers = pytest.importorskip("transformers")
    import tiny_models

    (tmp_path / "corpus.txt").write_text("\n".join(tiny_models.sentences(150)), encoding="utf-8")
    folder = tiny_models.save(tmp_path / "gpt2", "gpt2", n_layer=1, initializer_range=0.2)
    keys = {"models": folder, "datasets": str(tmp_path / "corpus.txt"), "sequence_length": 8}
    run = Run(tmp_path / "out", **keys, batch_size=1, precision="int8")
    assert run.trainer.engine_figures()["int8_share"] == 1 and run.verdict()["verified"]
    held_out = run.setup.workload.batches(run.folder, run.task.data.held_out, training=False)
    ids, labels, _ = held_out[0]
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids.long()).logits
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels.long()).exp().item()
    assert run.scores()["perplexity"] == pytest.approx(expected, rel=0.02)
