"""Translation under every implementation, and the BLEU that a study reports."""

import json
from pathlib import Path

import parallel_texts
import planned_runs
import pytest
import tiny_models
import torch
from helpers import benchmark

from ddlbench.analysis import methods
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import stored_runs
from ddlbench.core.errors import InputError
from ddlbench.core.tasks import load_task
from ddlbench.export.choosing import choose
from ddlbench.workloads.translation import vocabularies
from ddlbench.workloads.workload import Workload

pytestmark = [pytest.mark.slow, pytest.mark.needs("sacrebleu")]

#: There are enough for two ranks to have some to translate.
HELD_OUT = 140
COMMON = {"batch_size": 20, "epochs": 1, "lr": 0.003, "microbatches": 2, "warmup_steps": 0}
TRAINERS = [
    name
    for name in ("ddp", "horovod", "fsdp", "deepspeed", "gpipe-dist", "pipedream-2bw", "mesh")
    if name in planned_runs.NAMES
]
#: Each pipeline is cut within its decoder, where the encoder's output crosses too.
STUDIES = {
    "transformer": {
        "models": "transformer-tiny",
        "implementations": [*TRAINERS, "gpipe", "pipedream"],
        "cuts": [6],
        "zero_stage": 3,
        "pipeline_parallel": 2,
    },
    "gnmt": {
        "models": "gnmt-tiny",
        "implementations": ["fsdp", "deepspeed", "pipedream-flush"],
        "cuts": [5],
        "clip": 0.5,
    },
    "t5": {"implementations": ["fsdp"]},
}
REFUSED = {
    "transformer gpipe": "gpipe needs a trace",
    "transformer pipedream": "use weights of different ages",
}
TRAINED = [
    run
    for study, keys in STUDIES.items()
    for name in keys["implementations"]
    if name in planned_runs.NAMES and (run := f"{study} {name}") not in REFUSED
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    home = tmp_path_factory.mktemp("translation")
    common = COMMON | {"datasets": str(parallel_texts.corpus(home / "texts", 100, HELD_OUT))}
    studies = {name: common | keys for name, keys in STUDIES.items()}
    studies["t5"]["models"] = tiny_models.save(home / "t5", "t5")
    for keys in studies.values():
        keys["implementations"] = [it for it in keys["implementations"] if it in planned_runs.NAMES]
    return planned_runs.outcomes(studies, home)


@pytest.mark.parametrize("run", REFUSED)
def test_what_cannot_work_is_refused_at_planning(outcomes, run):
    assert REFUSED[run] in outcomes[run]["reason"]


@pytest.mark.parametrize("run", TRAINED)
def test_a_run_is_verified_and_its_translations_are_those_of_its_weights(outcomes, run):
    assert (outcomes[run]["status"], outcomes[run].get("verified")) == ("ok", True), outcomes[run]
    folder = Path(outcomes[run]["weights"]).parent
    task = load_task(folder)
    model = Workload(task.model, task.data).build(task.seed).eval()
    model.load_state_dict(torch.load(folder / "weights.pt"))
    vocabulary = vocabularies.load(folder.parents[1] / task.data.location)
    translations = (folder / "translations.txt").read_bytes().decode().split("\n")[:-1]
    assert len(translations) == HELD_OUT
    sentences = [source for source, _ in parallel_texts.pairs(HELD_OUT, seed=1)]
    for sentence in (min(sentences, key=len), sentences[0], max(sentences, key=len)):
        (source,) = vocabulary.ids([sentence], are_targets=False)
        most_tokens = max(2 * len(source) + 10, *task.data.label_shape)
        expected = vocabulary.text(
            parallel_texts.greedy(model, source, vocabulary.end, most_tokens)
        )
        assert translations[sentences.index(sentence)] == " ".join(expected.split())


def test_a_study_reports_the_bleu_that_sacrebleus_command_gives(tmp_path):
    texts, out = parallel_texts.corpus(tmp_path / "texts", train=640), tmp_path / "study"
    awkward = [
        ("", "Hund Katze."),
        ("dog cat.", ""),
        ("one\u2028two.", "eins\u2028zwei."),
        ("big dog " * 20, "groß Hund " * 20),
    ]
    held_out = [*awkward, *parallel_texts.pairs(HELD_OUT, seed=1), ("", "")]
    parallel_texts.write(texts, "val", held_out, newline="\r\n")
    (row,) = benchmark(
        out,
        models="transformer-tiny",
        datasets=str(texts),
        implementations="ddp",
        workers=2,
        device="cpu",
        batch_size=32,
        lr_warmup=20,
        epochs=20,
        target=15,
        stop_at_target=True,
        repeats=1,
        breakdown=False,
        verify=False,
    )
    folder = out / "runs" / row["run_id"]
    signature, bleu = parallel_texts.sacrebleu(texts / "val.de", folder / "translations.txt")
    assert (row["metric"], row["bleu_signature"]) == ("BLEU", signature)
    assert row["score"] == row["bleu"] == pytest.approx(bleu, abs=1e-7)
    assert (folder / "references.txt").read_bytes() == "".join(
        f"{reference}\n" for _, reference in held_out
    ).encode()

    *earlier, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert max(point["score"] for point in earlier) < 15 <= bleu
    assert row["seconds_to_target"] == last["seconds"]
    assert signature in str(methods.section(ResultTables.of(stored_runs(out)), {}))
    with pytest.raises(InputError, match="cannot be exported"):
        choose(out, "ddp")


def test_inference_on_trained_weights_gives_no_bleu_and_says_why(tmp_path):
    keys = {"models": "transformer-tiny", "datasets": "toy-translation", "device": "cpu"}
    keys |= {"steps": 2, "warmup_steps": 1, "batch_size": 4, "repeats": 1, "verify": False}
    benchmark(tmp_path / "trained", **keys, save_weights=True)
    (run,) = benchmark(tmp_path / "out", **keys, phase="inference", weights=tmp_path / "trained")
    assert (run["status"], run["score"], run["bleu"]) == ("ok", None, None)
    assert run["score_reason"].startswith("BLEU needs decoding")
