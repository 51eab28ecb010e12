"""The inference engines on this machine's device, wherever their libraries are installed.

They run in this process, since by now it may hold a GPU that admits only one.
"""

import pytest
import torch
import torch.distributed as dist
from direct import GPUS, pixels, task_of

from ddlbench.core.errors import Unavailable
from ddlbench.implementations import gpu_tuning
from ddlbench.implementations.base import trainer_class
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World
from ddlbench.worker import output_check, runs
from ddlbench.worker.training import Training

#: The last GPU, so that an engine which always took the first one would be noticed.
DEVICE = torch.device("cuda", GPUS - 1) if GPUS else torch.device("cpu")
PROVIDERS = {
    "onnxruntime": "CUDAExecutionProvider" if GPUS else "CPUExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}


@pytest.fixture
def with_tf32():
    """As in a tuned study. This process's libraries are loaded, so it is too late to forbid it."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    gpu_tuning.allow_tf32(True)
    with torch.cuda.device(DEVICE if GPUS else -1):
        yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, it) for name in PROVIDERS for it in IMPLEMENTATIONS[name].engine_precisions],
)
def test_an_engine_gives_torchs_outputs_on_its_own_provider(name, precision, tmp_path, with_tf32):
    data = pixels(tmp_path, count=256)
    task = task_of(name, "lenet", data, phase="inference", precision=precision, steps=5)
    if reason := IMPLEMENTATIONS[name].refusal(task.config):
        pytest.skip(reason)
    world = World(0, 1, 0, "127.0.0.1", "lo", [DEVICE], dist.HashStore())
    try:
        engine = trainer_class(name)(runs.setup_of(task, world, tmp_path))
    except Unavailable as reason:
        pytest.skip(str(reason))
    Training(engine, tmp_path, seed=0).run()
    assert len(engine.latencies) == task.config.warmup_steps + 5

    figures = engine.engine_figures()
    assert figures["provider"] == PROVIDERS[name]
    assert figures["int8_share"] == (1 if precision == "int8" else None)
    batch = next(engine.setup.workload.batches(tmp_path, 64).stream(1, [DEVICE], 0, torch.float32))
    assert engine.predict(batch).device == DEVICE
    verdict = output_check.verify(engine, tmp_path, seed=0, outcome={})
    assert verdict["verified"], verdict["reason"]
