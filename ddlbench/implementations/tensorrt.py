"""Inference by TensorRT, as ONNX Runtime's execution provider. It has never been run.

The CUDA provider is not offered beside it, so a graph that TensorRT cannot take whole is refused.
"""

import importlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddlbench.core.errors import Unsupported
from ddlbench.implementations import gpu_tuning, onnx_int8, onnx_sessions
from ddlbench.implementations.base import Setup
from ddlbench.implementations.onnx_runtime import OnnxRuntime
from ddlbench.implementations.onnx_sessions import TENSORRT, Session, onnxruntime

onnx_sessions.require(TENSORRT)


class TensorRT(OnnxRuntime):
    is_tensorrt = True

    def __init__(self, setup: Setup) -> None:
        if setup.data.is_ragged:
            raise Unsupported(
                "TensorRT would build its engine again while the clock runs, because with "
                "`collate` each batch may have another shape; pad the samples in the dataset"
            )
        # The provider has no option for TF32, which TensorRT uses unless this variable forbids it.
        if not gpu_tuning.tf32_in_effect(setup.world.device):
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        self._version = ""
        # If TensorRT came from pip, only importing it lets the provider find its libraries.
        with suppress(ImportError):
            self._version = importlib.import_module("tensorrt").__version__
        super().__init__(setup)

    def choose_provider(self) -> str:
        return TENSORRT

    def engine_name(self) -> str:
        return f"{f'TensorRT {self._version}'.strip()} through {super().engine_name()}"

    def provider_settings(self) -> dict[str, str]:
        """The graph's shapes are fixed, so the engine is built when the session is made."""
        precision = self.setup.config.precision
        return {
            "device_id": str(self.device.index),
            "trt_fp16_enable": str(precision == "fp16"),
            # The graph has its own scales, so it needs no calibration table.
            "trt_int8_enable": str(precision == "int8"),
            "trt_engine_cache_enable": "False",
        }

    def open_int8(self, file: Path, options: Any) -> tuple[Session, float]:
        # ONNX Runtime's own rewriting would move the Q/DQ pairs that TensorRT goes by.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = Session(file, options, self.provider, self.provider_settings())
        return session, onnx_int8.share_quantised(file)
