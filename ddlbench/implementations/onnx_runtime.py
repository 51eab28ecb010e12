"""Inference by ONNX Runtime, on the CPU or with its CUDA provider. Workers share nothing.

The baseline's loop takes the latencies, so they mean the same. Only the forward pass differs.
"""

import math
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from ddlbench.core.errors import Unsupported
from ddlbench.core.outcomes import Outcome
from ddlbench.implementations import gpu_tuning, onnx_export, onnx_int8, onnx_sessions
from ddlbench.implementations.base import OnUpdate, Setup
from ddlbench.implementations.onnx_export import Graph
from ddlbench.implementations.onnx_sessions import CPU, CUDA, Session, onnxruntime
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.workloads.batches import Batch, Inputs
from ddlbench.workloads.workload import Output

#: The ranges of int8's activations come from this many training samples.
CALIBRATION_SAMPLES = 256
#: Every repeat and every replica calibrates on the same ones.
_CALIBRATION_SEED = 2**31


@dataclass(frozen=True)
class _Engine:
    """The model, ready to run on batches of one size."""

    graph: Graph
    session: Session
    int8_share: float | None


class OnnxRuntime(PyTorch):
    is_tensorrt = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.device = setup.world.device
        self.provider = self.choose_provider()
        if self.provider != CPU:
            onnx_sessions.try_provider(self.provider, self.device)
        #: By the number of samples. Only the last held-out batch needs another than the first.
        self._engines: dict[int, _Engine] = {}
        self._timed = self._engine(sum(self.microbatch_sizes))

    def wrap(self) -> nn.Module:
        """torch's model stays on the CPU, where it is exported and then checks the outputs."""
        return self.module

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        # After preparing a batch, torch's threads would spin on the cores that the engine needs.
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if self.provider == CPU else threads)
        try:
            super().train(batches, on_update)
        finally:
            torch.set_num_threads(threads)

    def predict(self, batch: Batch) -> Output | None:
        if not (samples := self.setup.workload.count(batch.inputs)):
            return None
        engine = self._engine(samples)
        feed = engine.graph.feed(batch.inputs)
        try:
            if self.provider == CPU:
                return engine.graph.output(engine.session.run(feed))
            return engine.graph.output(engine.session.run_bound(feed, self.device))
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
            reason = " ".join(str(error).split())[:300]
            raise Unsupported(f"its ONNX graph does not take every batch: {reason}") from None

    def engine_figures(self) -> Outcome:
        figures = Outcome(
            engine=self.engine_name(),
            provider=self._timed.session.provider,
            int8_share=self._timed.int8_share,
        )
        if self.provider != CPU:
            # torch's default for TF32, which covers only convolutions, is not the engine's.
            figures["tf32"] = bool(gpu_tuning.tf32_in_effect(self.device))
        return figures

    # TensorRT overrides these.

    def choose_provider(self) -> str:
        return CUDA if self.device.type == "cuda" else CPU

    def engine_name(self) -> str:
        return f"ONNX Runtime {onnxruntime.__version__}"

    def provider_settings(self) -> dict[str, str]:
        if self.provider == CPU:
            return {}
        return {
            "device_id": str(self.device.index),
            "use_tf32": "1" if gpu_tuning.tf32_in_effect(self.device) else "0",
            "cudnn_conv_algo_search": "EXHAUSTIVE" if self.setup.config.tuned else "HEURISTIC",
        }

    def open_int8(self, file: Path, options: Any) -> tuple[Session, float]:
        """The session, and the share of its convolutions and matrix products that are in int8."""
        optimised = file.with_name("optimised.onnx")
        options.optimized_model_filepath = str(optimised)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "optimised.data"
        )
        # This would join a product and its bias into an operator that then stays in floats.
        skipped = ["MatMulAddFusion"]
        session = Session(file, options, self.provider, self.provider_settings(), skipped)
        return session, onnx_int8.share_in_integers(optimised)

    # Building.

    def _engine(self, samples: int) -> _Engine:
        if samples not in self._engines:
            with torch.inference_mode(False), _temporary_folder() as folder:
                self._engines[samples] = self._build(samples, folder)
        return self._engines[samples]

    def _build(self, samples: int, folder: Path) -> _Engine:
        config = self.setup.config
        example = next(self._training_inputs(samples))
        graph = onnx_export.export(self.module, self.setup.workload, example, folder / "fp32.onnx")
        options = onnx_sessions.session_options(config.threads)
        if config.precision != "int8":
            session = Session(graph.file, options, self.provider, self.provider_settings())
            return _Engine(graph, session, int8_share=None)

        feeds = (
            {name: tensor.numpy() for name, tensor in graph.feed(inputs).items()}
            for inputs in self._training_inputs(samples)
        )
        quantised = onnx_int8.quantise(graph.file, feeds, config.threads, self.is_tensorrt)
        session, share = self.open_int8(quantised, options)
        if not share:
            raise Unsupported("none of its convolutions and matrix products would run in int8")
        return _Engine(graph, session, share)

    def _training_inputs(self, samples: int) -> Iterator[Inputs]:
        """Batches on the CPU, to export with and to calibrate on. None is ever held out."""
        setup = self.setup
        assert setup.study is not None
        batches = setup.workload.batches(setup.study, samples, seed=_CALIBRATION_SEED)
        steps = min(math.ceil(CALIBRATION_SAMPLES / samples), batches.per_epoch)
        for batch in batches.stream(steps, [torch.device("cpu")], loaders=0, dtype=setup.dtype):
            yield batch.inputs


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """It holds several copies of the weights, so it is removed even if this rank is killed."""
    folder = tempfile.mkdtemp(prefix="ddlbench-onnx-")
    # The shell waits until its input is closed, which happens however this process ends.
    command = ["sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, cwd="/", start_new_session=True),
        mock.patch.object(tempfile, "tempdir", folder),  # The quantiser makes folders of its own.
    ):
        yield Path(folder)
