"""Translation on the stand-in for CUDA. See test_cuda_path.py."""

from dataclasses import replace

import cuda_cases
import parallel_texts
import pytest
from cuda_cases import Case
from test_cuda_path import faults_of

pytestmark = [pytest.mark.slow, pytest.mark.needs("cuda_stand_in"), pytest.mark.needs("sacrebleu")]

COMMON = {"batch_size": 20, "workers": 2, "epochs": 3, "warmup_steps": 3, "precision": "bf16"}


@pytest.fixture(scope="module")
def run(stand_in):
    with cuda_cases.runner(stand_in) as run_case:
        yield run_case


@pytest.mark.parametrize(
    "keys",
    [
        {"models": "transformer-tiny", "implementations": "fsdp"},
        {"models": "gnmt-tiny", "implementations": "pipedream-flush", "cuts": [5]},
    ],
    ids=lambda keys: keys["models"],
)
def test_a_killed_run_resumes_and_translates_without_waiting_in_its_steps(run, tmp_path, keys):
    keys = COMMON | keys | {"datasets": str(parallel_texts.corpus(tmp_path / "texts"))}
    (task,) = cuda_cases.plan(tmp_path / "study", **keys, save_every=1e-6, microbatches=2)
    case = Case(tmp_path / "study", task)
    run(replace(case, patch="killed_after_a_checkpoint"))
    run(case)
    assert case.result["restarts"] == 1
    assert case.verdict["verified"], case.verdict["reason"]
    assert faults_of(case) == []
    translations = tmp_path / "study" / task.path / "translations.txt"
    _, bleu = parallel_texts.sacrebleu(tmp_path / "texts" / "val.de", translations)
    assert case.result["bleu"] == pytest.approx(bleu, abs=1e-7)
