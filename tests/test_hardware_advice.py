"""`advise --hardware`: hardware files, counted models, the search, and the plan's warnings."""

import json
from dataclasses import asdict
from functools import cache

import made_up
import pytest
from helpers import ROOT, ddlbench, write_study
from test_links import TWO_NODES, nccl_tests

from ddlbench import InputError, Study
from ddlbench.advisor.measurements import LayerCost, Origin, write_origin
from ddlbench.advisor.search import Question
from ddlbench.analysis import hardware_advice
from ddlbench.app import workflow
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.sizes import Numerics
from ddlbench.implementations import own_keys
from ddlbench.study import hardware_files, link_files, sites
from ddlbench.study.appraisal import appraise

GIB = 2**30
GPUS = ["v100-32gb", "t4", "a100-40gb", "a100-80gb", "h100-80gb", "h200", "gh200", "mi250x"]
LAYERS, HIDDEN, INNER, WORDS, LENGTH = 32, 4096, 11008, 32000, 2048
BLOCK_MATRICES = 4 * HIDDEN**2 + 3 * HIDDEN * INNER
WEIGHTS = LAYERS * (BLOCK_MATRICES + 2 * HIDDEN) + 2 * WORDS * HIDDEN + HIDDEN
slow = pytest.mark.slow


# Hardware files.


def test_every_promised_name_and_every_shipped_site_has_hardware():
    shipped_sites = [name for name in sites.names() if name not in ("local", "slurm")]
    assert sorted(hardware_files.names()) == sorted(GPUS + shipped_sites)
    for name in shipped_sites:
        site = sites.read(name)
        hardware = hardware_files.read(site.hardware)
        assert (hardware.name, hardware.gpus_per_node) == (name, site.gpus_per_node)


@pytest.mark.parametrize("name", hardware_files.names())
def test_each_shipped_figure_names_its_source(name):
    lines = (ROOT / "hardware" / f"{name}.yaml").read_text().splitlines()
    figures = [line for line in lines if not line.startswith(("#", "gpu:", "extends:"))]
    assert [line for line in figures if " # " not in line] == []


def test_a_users_file_replaces_what_it_names_and_what_depends_on_that(tmp_path):
    text = (
        "Extends: A100_40GB\nmemory: 48 GB\ngpus-per-node: 2\nbetween_nodes: 25GbE\nlatency: 30 µs"
    )
    (tmp_path / "ours.yaml").write_text(text, encoding="utf-16")
    ours, parent = (
        hardware_files.read(str(tmp_path / "ours.yaml")),
        hardware_files.read("a100-40gb"),
    )
    changed = {key: it for key, it in asdict(ours).items() if it != getattr(parent, key)}
    expected = {"name": "ours", "memory": 48 * GIB, "gpus_per_node": 2, "between_nodes": 25e9 / 8}
    assert changed == pytest.approx(expected | {"links_per_node": 1, "latency": 30e-6})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory: 80GB", "needs fp32_tflops, memory_bandwidth, gpus_per_node"),
        ("extends: t4\nmemory: 80", "give it a unit"),
        ("extends: t4\nbetween_nodes: 100", "needs a clear unit"),
        ("extends: t4\nlatency: 5", "with its unit"),
        ("extends: t4\nbf16_tflops: 312e12", "not a number of TFLOP/s"),
        ("extends: t4\nnetwork_share: 60", "less than or equal to 1"),
        ("extends: t4\ngpu_per_node: 4", 'did you mean "gpus_per_node"'),
        ("extends: a100", "unknown hardware"),
        ("extends: ours.yaml", "extends itself"),
        ("extends: t4\nmeasured_links: gone.log", "gone.log: cannot be read"),
    ],
)
def test_a_bad_hardware_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "ours.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        hardware_files.read(str(tmp_path / "ours.yaml"))


def test_a_gpu_is_recognised_by_its_name_and_its_memory():
    a100, h200 = hardware_files.read("a100-40gb"), hardware_files.read("h200")
    assert a100.is_same_gpu("NVIDIA A100-SXM4-40GB") and h200.is_same_gpu("NVIDIA H200")
    assert not a100.is_same_gpu("NVIDIA A100-SXM4-80GB") and not a100.is_same_gpu(None)
    assert not h200.is_same_gpu("NVIDIA GH200 144G HBM3e")


# A Llama of 7 billion weights.


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    shape = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    shape |= {"num_attention_heads": 32, "vocab_size": WORDS, "max_position_embeddings": 4096}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **shape}
    (folder / "config.json").write_text(json.dumps(config))
    keys = {"models": str(folder), "datasets": "tokens", "sequence_length": LENGTH}
    return keys | {"precision": "bf16", "batch_size": 64, "workers": 16}


@pytest.fixture(scope="module")
def advise(llama):
    inspected = cache(lambda lora: workflow.plan_study(Study(**llama, lora=lora, device="cpu")))

    def advise(hardware="a100-40gb", question=None, **keys):
        study, plan = Study(**llama | keys), inspected(keys.get("lora"))
        (found,) = appraise(
            study, hardware_files.read(hardware), question or Question(), None, plan
        )
        return found

    return advise


def studied(appraisal, *names):
    """The study's own candidates, by the values of these settings."""
    own = [it for it in appraisal.candidates if it.as_studied]
    return {tuple(it.config.settings().get(name) for name in names): it for it in own}


@slow
def test_the_counted_work_is_what_the_formulas_give(advise):
    profile = advise(implementations="fsdp").profile
    whole, sliced = (profile.variant(Numerics.GATHERED, count).sizes(3) for count in (1, 4))
    tokens = 3 * LENGTH
    products = 2 * tokens * (LAYERS * BLOCK_MATRICES + WORDS * HIDDEN)
    assert whole.parameter_bytes.sum() == 4 * WEIGHTS
    assert whole.forward.matrix_flops.sum() == pytest.approx(products, rel=1e-3)
    assert whole.backward.matrix_flops.sum() == pytest.approx(2 * products, rel=1e-3)
    causal = LAYERS * 2 * tokens * LENGTH * HIDDEN
    assert whole.forward.attention_flops.sum() == pytest.approx(causal)
    # In 16 bits, a block keeps four wide tensors and about a dozen narrow ones, and no scores.
    kept_per_token = whole.activation_bytes[5] / tokens
    assert 2 * (4 * INNER + 8 * HIDDEN) <= kept_per_token <= 2 * (4 * INNER + 14 * HIDDEN)
    assert sliced.forward.matrix_flops.sum() == pytest.approx(products / 4, rel=1e-3)
    assert (sliced.forward.reductions[5], sliced.backward.reductions[5]) == (2, 2)
    assert sliced.forward.reduced_bytes[5] == 2 * 2 * tokens * HIDDEN


@slow
def test_ddp_does_not_fit_and_what_is_suggested_instead_is_a_valid_study(advise, llama):
    appraisal = advise(implementations="ddp")
    best, ddp = appraisal.candidates[0], studied(appraisal)[()]
    assert not ddp.fits and ddp.prediction.held_bytes > 16 * WEIGHTS
    assert best.fits and not best.as_studied and best.config.implementation in ("fsdp", "mesh")
    share_of_peak = 6 * WEIGHTS * LENGTH * best.rate / (16 * 312e12)
    assert 0.35 < share_of_peak < 0.65
    for it in appraisal.candidates:
        again = advise(implementations=it.config.implementation, **own_keys.changes(it.config))
        assert studied(again)[()].prediction == it.prediction


@slow
def test_each_saving_of_memory_shows_and_has_its_price(advise):
    keys = {"checkpoint": ["never", "always"], "accumulation": [1, 4], "zero_stage": [1, 2, 3]}
    found = advise(implementations="deepspeed", offload=[False, True], **keys)
    found = studied(found, "zero_stage", "checkpoint", "accumulation", "offload")
    held = {key: it.prediction.held_bytes for key, it in found.items()}
    plain = 3, "never", 1, None
    for saving in ((3, "always", 1, None), (3, "never", 4, None), (3, "never", 1, True)):
        assert held[saving] < held[plain] and found[saving].seconds > found[plain].seconds
    by_stage = [held[stage, "always", 4, None] for stage in (1, 2, 3)]
    assert by_stage[0] - by_stage[1] == pytest.approx(4 * WEIGHTS * 15 / 16, rel=0.02)
    gathered = 4 * 4 * BLOCK_MATRICES  # Two blocks, and the gradients of two.
    assert by_stage[1] - by_stage[2] == pytest.approx(4 * WEIGHTS * 15 / 16 - gathered, rel=0.02)
    assert 1.25 < found[3, "always", 1, None].seconds / found[plain].seconds < 1.4


@slow
def test_with_lora_ddp_fits_and_sends_next_to_nothing(advise):
    keys = {"implementations": "ddp", "checkpoint": "always", "accumulation": 4}
    slow_link = Question(bandwidth=10e9 / 8)
    full, lora = (studied(advise("a100-80gb", slow_link, **keys, lora=it))[()] for it in (None, 8))
    assert lora.fits and 4 * WEIGHTS < lora.prediction.held_bytes < 4.6 * WEIGHTS
    assert full.prediction.limit.startswith("gradient traffic")
    lost = [it.prediction.losses["gradient traffic"] for it in (lora, full)]
    assert lost[0] < 0.005 * lost[1]


@slow
def test_every_implementation_and_schedule_is_predicted(advise):
    appraisal = advise("h200", implementations=["all", "mesh"], workers=8)
    ((untraced, reason),) = appraisal.unpredicted
    assert untraced.implementation == "gpipe" and "needs a trace" in reason
    assert len(studied(appraisal, "implementation")) == 12
    schedules = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
    keys = {"tensor_parallel": [1, 2], "pipeline_parallel": 4, "microbatches": 16}
    found = advise("h200", implementations="mesh", pipeline_schedule=schedules, **keys)
    found = studied(found, "tensor_parallel", "pipeline_schedule")
    seconds = [found[1, name].seconds for name in schedules[1:]]
    assert seconds == sorted(seconds, reverse=True)
    assert found[1, "gpipe"].prediction.held_bytes > 2 * found[1, "1f1b"].prediction.held_bytes
    assert found[2, "1f1b"].prediction.losses["tensor-parallel traffic"] > 0


@slow
def test_a_batch_that_is_too_small_to_share_grows_and_says_so(advise):
    appraisal = advise(implementations="fsdp", workers=256)
    assert appraisal.candidates[0].config.global_batch == 256
    said = str(hardware_advice.sections([appraisal]))
    assert "batch_size=256) first" in said and "cannot be split into 256 parts" in said


@slow
def test_measured_links_replace_the_nominal_rate_and_its_caveat(advise, tmp_path):
    (tmp_path / "log").write_text(nccl_tests(TWO_NODES, 1e9))
    keys = {"implementations": "fsdp", "checkpoint": "always"}
    nominal = advise("snellius", **keys)
    measured = advise("snellius", Question(links=tuple(link_files.read(tmp_path / "log"))), **keys)
    assert studied(measured)[()].seconds > 5 * studied(nominal)[()].seconds
    assert "of a nominal 400 Gbit/s" in str(hardware_advice.sections([nominal]))
    assert "nominal" not in str(hardware_advice.sections([measured]))


@slow
def test_the_command_prints_json_and_writes_nothing(llama, tmp_path):
    study = write_study(tmp_path / "study.yaml", **llama, implementations=["ddp", "fsdp"])
    done = ddlbench("advise", study, "--hardware", "a100-40gb", "--format", "json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    best, *others = json.loads(done.stdout)
    assert (best["implementation"], best["fits"], best["as_studied"]) == ("fsdp", True, False)
    assert best["samples_per_second"] == pytest.approx(64 / best["step_seconds"])
    assert best["tokens_per_second"] == pytest.approx(LENGTH * best["samples_per_second"])
    low, high = best["step_seconds_range"]
    assert low < best["step_seconds"] < high and best["peak_memory_bytes"] < 40 * GIB
    assert {it["implementation"] for it in others if it["as_studied"] and not it["fits"]} == {
        "ddp",
        "fsdp",
    }
    assert list(tmp_path.iterdir()) == [study]


@slow
@pytest.mark.parametrize(
    ("site", "said"),
    [
        ("extends: snellius", "a GPU of ours has 40.0 GiB"),
        ("{gpus_per_node: 4, cores_per_node: 64}", "does not say how much a worker has"),
    ],
)
def test_the_plan_warns_of_what_will_not_fit(llama, tmp_path, site, said):
    (tmp_path / "ours.yaml").write_text(site)
    keys = {"implementations": ["ddp", "fsdp"], "checkpoint": "always", "batch_size": 16}
    plan = workflow.plan_study(Study(**llama | keys, site=str(tmp_path / "ours.yaml")))
    (warning,) = [note for note in plan.notes if "fit in memory" in note]
    assert said in warning and "ddp on 16" in warning and "fsdp" not in warning


# Other models.


@slow
def test_a_small_model_gets_no_warning_and_a_missing_dataset_is_no_obstacle(tmp_path):
    keys = {
        "models": "resnet50",
        "datasets": "imagenet",
        "data_dir": str(tmp_path),
        "site": "mahti",
    }
    study = Study(**keys, batch_size=32, precision="fp16")
    (appraisal,) = appraise(study, hardware_files.read("mahti"), Question())
    assert appraisal.candidates[0].rate == pytest.approx(1085, rel=0.3), "as CSC measured"
    plan = workflow.plan_study(Study(**study.given(), synthetic=True))
    assert not [note for note in plan.notes if "memory" in note]


@slow
@pytest.mark.parametrize(("gpu", "is_used"), [("NVIDIA A100-SXM4-40GB", True), ("Tesla T4", False)])
def test_a_folders_profile_and_runs_replace_the_estimates_for_their_own_gpu(tmp_path, gpu, is_used):
    keys = {"models": "lenet", "datasets": "mnist", "synthetic": True, "site": "mahti"}
    study = Study(**keys, implementations="ddp", workers=[1, 2], repeats=1)
    plan = workflow.plan_study(study)
    folder = folders.claim(tmp_path / "out")
    plan.save(folder)
    hardware = hardware_files.read("mahti")
    (estimated,) = appraise(study, hardware, Question())

    environment = {"gpu": gpu, "torch": "2.9"}
    layers = [LayerCost(0.1, 0.2, 0, 4, 0, 0)] * estimated.profile.layer_count
    links = {"within": made_up.link(1e12)}
    place = made_up.profile(folder, layers, links=links, memory_bytes=40 * GIB)
    write_origin(place, Origin(environment=environment, site_digest=None, partitions=[]))
    result = {"status": "ok", "step_seconds": 7.0, "environment": environment}
    records.write(folder / plan.runs[0].path / "result.json", result)

    (appraisal,) = appraise(study, hardware, Question(), folder)
    found = studied(appraisal, "workers")
    if is_used:
        assert (found[1,].seconds, found[2,].measured_seconds) == (7, None)
        share_of_profiled_batch = found[2,].config.samples_per_pass / 64
        assert found[2,].seconds == pytest.approx(
            0.3 * len(layers) * share_of_profiled_batch, rel=0.01
        )
    else:
        assert [it.prediction for it in appraisal.candidates] == [
            it.prediction for it in estimated.candidates
        ]
        assert not any(it.measured_seconds for it in appraisal.candidates)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hardware", "a100"], "unknown hardware"),
        (["--hardware", "gone.yaml"], "gone.yaml does not exist"),
        (["--hardware", "t4", "--links", "gone.log"], "gone.log: cannot be read"),
        (["--hardware", "t4", "--set", "phase=inference"], "only training"),
        ([], "add --hardware"),
    ],
)
def test_a_bad_question_is_refused(arguments, message):
    done = ddlbench("advise", "quickstart", *arguments)
    assert done.returncode == 2 and message in done.stderr


@slow
def test_nothing_is_suggested_that_the_nodes_cannot_run():
    study = Study(
        models="vgg11", datasets="cifar10", synthetic=True, implementations="gpipe", workers=8
    )
    (appraisal,) = appraise(study, hardware_files.read("t4"), Question())
    assert {it.config.implementation for it in appraisal.candidates} <= {"ddp", "fsdp", "mesh"}
    assert "cannot leave a node" in appraisal.unpredicted[0][1]


@slow
def test_a_suggestion_names_a_key_of_the_study_even_to_set_it_back(advise):
    appraisal = advise(implementations="deepspeed", zero_stage=0, checkpoint="always", workers=64)
    _, _, table, *_ = hardware_advice.sections([appraisal])[0]
    suggested = [row["keys"] for row in table.rows if row["from"] == "suggested"]
    assert suggested and all("checkpoint=" in it and "zero_stage=" in it for it in suggested)


@slow
def test_random_tokens_never_run_short_and_a_slower_link_never_helps(advise):
    appraisal = advise("h200", implementations="fsdp", workers=4096, scaling="weak", batch_size=2)
    assert studied(appraisal)[()].config.global_batch > appraisal.data.train
    for candidate, rate in zip(appraisal.candidates, appraisal.rates_on_slow_links, strict=True):
        assert rate <= candidate.rate


U_NET = """
import torch
from torch import nn

def block(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(True))

class Net(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.down = nn.ModuleList(block(width) for width in (3, 32, 32, 32))
        self.up = nn.ModuleList(block(64) for _ in range(3))
        self.head = nn.Linear(32, classes)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x := layer(x))
        for layer, skip in zip(self.up, skips[-2::-1]):
            x = layer(torch.cat([x, skip], 1))
        return self.head(x.mean((2, 3)))
"""


@slow
def test_the_skips_of_a_u_net_are_kept_once_however_many_cuts_they_cross(tmp_path):
    (tmp_path / "net.py").write_text(U_NET)
    study = Study(models=f"{tmp_path}/net.py:Net", datasets="cifar10", synthetic=True)
    (appraisal,) = appraise(study, hardware_files.read("t4"), Question())
    assert appraisal.model.is_cut_by_blocks and appraisal.profile.layer_count > 4
    # Each block keeps two maps, each of the last three an input of two, and the first its image.
    maps = 7 * 2 + 3 * 2 + 3 / 32
    for samples in (2, 500):
        kept = appraisal.profile.sizes(samples).activation_bytes.sum()
        assert kept == pytest.approx(samples * maps * 32**3 * 4, rel=0.01)
