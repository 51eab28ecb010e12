"""The translation models, their loss, their schedule and greedy decoding."""

from dataclasses import replace

import parallel_texts
import pytest
import torch
import transformers
from torch import nn

from ddlbench import Study
from ddlbench.app import workflow
from ddlbench.core.data import LibraryModel, Model
from ddlbench.core.errors import InputError
from ddlbench.workloads import counting
from ddlbench.workloads.catalog import DATASETS, learning_rate
from ddlbench.workloads.translation import decoding
from ddlbench.workloads.workload import Workload

TINY = ("transformer-tiny", "gnmt-tiny")
END = 2
SOURCES = [[5, 6, 7, 8, 9, 3, END], [4, END], [9, 8, 3, END]]


def workload_of(name, vocabulary=12):
    data = replace(DATASETS["toy-translation"], classes=vocabulary, vocabulary=vocabulary)
    return Workload(Model(name), data)


def count(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def scrambled(model, deviation):
    """A new model says the same whatever it reads, which would hide a fault in decoding."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=deviation)
    return model.double().eval()


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_transformer_has_the_weights_of_torchs_own_and_one_embedding():
    with torch.device("meta"):
        expected = count(nn.Transformer(1024, 16, 6, 6, 4096), nn.Embedding(32_000, 1024))
    assert count(workload_of("transformer", 32_000).skeleton()) == expected == 209_129_472


def test_gnmt_has_the_weights_of_mlbenchs_layers():
    with torch.device("meta"):
        encoder = count(
            nn.LSTM(1024, 1024, bidirectional=True), nn.LSTM(2048, 1024), nn.LSTM(1024, 1024, 2)
        )
        decoder = count(nn.LSTM(1024, 1024)) + 3 * count(nn.LSTM(2048, 1024))
        words = count(nn.Embedding(32_000, 1024), nn.Linear(1024, 32_000))
    attention = 2 * 1024 * 1024 + 2 * 1024 + 1
    expected = encoder + decoder + words + attention
    assert count(workload_of("gnmt", 32_000).skeleton()) == expected == 160_015_617


@pytest.mark.parametrize("name", TINY)
def test_a_logit_depends_on_no_padding_and_on_no_later_label(name):
    model = scrambled(workload_of(name).build(seed=0), 0.3)
    ids, labels = torch.tensor([[5, 6, 7, END]]), torch.tensor([[8, 9, END]])
    alone = model(ids, torch.ones_like(ids), labels)
    padded_ids = torch.tensor([[5, 6, 7, END, 0, 0]])
    padded = model(padded_ids, padded_ids > 0, torch.tensor([[8, 9, END, -100]]))
    torch.testing.assert_close(padded[:, :3], alone)
    changed = model(ids, torch.ones_like(ids), torch.tensor([[8, 4, END]]))
    torch.testing.assert_close(changed[:, :2], alone[:, :2])
    assert not torch.allclose(changed[:, 2], alone[:, 2])


def test_the_loss_is_smoothed_and_is_a_mean_over_tokens():
    logits = torch.randn(2, 3, 12, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([[4, 5, END], [END, -100, -100]])
    surprise = -logits.log_softmax(2)
    tokens = [(0, 0), (0, 1), (0, 2), (1, 0)]
    expected = sum(0.9 * surprise[it][labels[it]] + 0.1 * surprise[it].mean() for it in tokens) / 4
    loss = workload_of("gnmt-tiny").with_scoring(weighting="torch").loss(logits, labels)
    assert (float(loss.mean), loss.weight) == (pytest.approx(float(expected)), 4)


@pytest.mark.parametrize("name", [*TINY, "T5", "Marian", "a user's"])
def test_decoding_in_groups_gives_what_a_plain_loop_does(name):
    workload = workload_of(name if name in TINY else TINY[0])
    model = workload.build(seed=0)
    most_tokens = [2 * len(source) + 10 for source in SOURCES]
    if name == "a user's":
        model = _Wrapped(model)
        workload = workload.with_model(code=object()).with_calling(labels_as="labels")
        most_tokens = [10] * len(SOURCES)
    elif name not in TINY:
        model = _hugging_face(name)
        workload = workload.with_model(library=_LIBRARY)
    scrambled(model, 0.6)
    expected = [
        parallel_texts.greedy(model, source, END, most)
        for source, most in zip(SOURCES, most_tokens, strict=True)
    ]
    assert len({token for translation in expected for token in translation}) > 2
    assert decoding.translate(workload, model, SOURCES, END) == expected


class _Wrapped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels):
        return self.model(input_ids, attention_mask, labels)


_LIBRARY = LibraryModel(
    library="transformers",
    name="tiny",
    folder=None,
    revision=None,
    fingerprint="",
    pretrained=False,
    files=[],
    has_weight_files=False,
    objective="seq2seq",
)


def _hugging_face(name):
    common = {"vocab_size": 12, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
    if name == "T5":
        config = transformers.T5Config(**common, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        halves = {f"{half}_{it}": sizes[it] for half in ("encoder", "decoder") for it in sizes}
        config = transformers.MarianConfig(**common, **halves, decoder_vocab_size=12)
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


def test_stacked_recurrent_layers_can_be_sized_in_16_bits():
    with torch.device("meta"):
        layers, x = nn.ModuleList([nn.LSTM(8, 8), nn.LSTM(8, 8)]), torch.empty(5, 2, 8)
    counted = counting.count(
        lambda _: [layers[1](layers[0](x)[0])[0]], layers.parameters(), x, autocasts=True
    )
    # For each of 10 tokens, each layer multiplies by two matrices for each of its four gates.
    assert counted.forward.matrix_flops == 10 * 2 * (2 * 4) * (2 * 8 * 8)


def planned(folder, **keys):
    keys = {"device": "cpu", "repeats": 1, "models": TINY[0], "datasets": "tokens"} | keys
    return workflow.prepare(Study(**keys), folder)


def test_the_schedule_is_that_of_transformers_own(tmp_path):
    (run,) = planned(tmp_path, lr=0.5, schedule="inverse-sqrt", lr_warmup=4).runs
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = transformers.get_inverse_sqrt_schedule(optimizer, num_warmup_steps=4)
    for step in range(12):
        optimizer.step()
        schedule.step()  # Its first rate is zero, which would waste an update.
        assert learning_rate(run.config, step, 5, 12) == pytest.approx(schedule.get_last_lr()[0])


def test_another_schedule_has_no_warmup_in_its_id(tmp_path):
    plan = planned(tmp_path, schedule="cosine", lr_warmup=[4, 8])
    assert [run.config.extra for run in plan.runs] == [{}]


@pytest.mark.needs("sacrebleu")
@pytest.mark.parametrize("target", ["15%", 0.15, 150])
def test_a_target_that_is_no_bleu_is_refused(tmp_path, target):
    with pytest.raises(InputError, match="write 25 BLEU as 25"):
        planned(tmp_path, datasets="toy-translation", target=target)


USERS_MODELS = """
from torch import nn

class Words(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.logits = nn.Embedding(classes, classes)

    def forward(self, input_ids, attention_mask, labels):
        return self.logits(input_ids)

class OnlyLoss(Words):
    def forward(self, input_ids, attention_mask, labels):
        return nn.functional.cross_entropy(self.logits(input_ids).transpose(1, 2), labels)
"""


@pytest.mark.needs("sacrebleu")
def test_a_users_model_needs_logits_to_be_scored(tmp_path):
    (tmp_path / "net.py").write_text(USERS_MODELS)
    models = [f"{tmp_path}/net.py:{name}" for name in ("Words", "OnlyLoss")]
    plan = planned(tmp_path / "study", models=models, datasets="toy-translation", epochs=1)
    with_logits, without = (plan.unsupported.get(run.config.id) for run in plan.runs)
    assert with_logits is None and "BLEU needs logits" in without


@pytest.mark.needs("sacrebleu")
def test_a_model_on_the_wrong_kind_of_data_is_unsupported(tmp_path):
    datasets = ["toy-translation", "mnist-5k"]
    plan = planned(tmp_path, models=[TINY[1], "gpt-tiny", "lenet"], datasets=datasets)
    reasons = {
        (run.config.model, run.config.dataset): plan.unsupported.get(run.config.id)
        for run in plan.runs
    }
    assert reasons["gnmt-tiny", "toy-translation"] is None
    assert "takes pairs of sentences" in reasons["gnmt-tiny", "mnist-5k"]
    assert "takes plain text" in reasons["gpt-tiny", "toy-translation"]
    assert "image" in reasons["lenet", "toy-translation"]
