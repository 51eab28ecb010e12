"""ONNX Runtime's sessions, each on one execution provider and on no other.

Left to itself, ONNX Runtime only warns when a provider is missing or fails, and uses the CPU.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddlbench.core.errors import Unavailable, Unsupported, one_line

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when the library is loaded.
import onnxruntime

onnxruntime.disable_telemetry_events()

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
_LIBRARIES = {CUDA: "CUDA and cuDNN", TENSORRT: "TensorRT, CUDA and cuDNN"}
_ONLY_ERRORS = 3
#: ONNX's numbers for the types of tensors.
_ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
}


def require(provider: str) -> None:
    """A build may list a provider whose libraries are missing. Only a session shows that."""
    if provider not in onnxruntime.get_available_providers():
        raise Unavailable(
            f"this build of ONNX Runtime has no {provider}; install onnxruntime-gpu in place of "
            "onnxruntime"
        )


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    # Given a number, it leaves its threads on the cores that this rank is pinned to.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _ONLY_ERRORS
    # Without this, sums of 8-bit products would saturate on x86 processors that have no VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options


class Session:
    def __init__(
        self,
        file: Path,
        options: Any,
        provider: str,
        settings: dict[str, str],
        skipped: Sequence[str] = (),
    ) -> None:
        """`settings` are the provider's own options. `skipped` names rewritings of the graph."""
        if provider != CPU:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        try:
            self._session = _open(str(file), options, provider, settings, skipped)
        except (MemoryError, Unavailable):
            raise
        except Exception as error:
            if "allocat" in str(error).lower() or "out of memory" in str(error).lower():
                raise
            raise Unsupported(f"{provider} cannot run all of it: {one_line(error)}") from None
        #: The provider that runs the graph, as the session reports it.
        self.provider: str = self._session.get_providers()[0]
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def run(self, feed: dict[str, Tensor]) -> list[Tensor]:
        """On the CPU, neither the inputs nor the outputs are copied."""
        arrays = self._session.run(self._outputs, {it: feed[it].numpy() for it in self._inputs})
        return [torch.from_numpy(array) for array in arrays]

    def run_bound(self, feed: dict[str, Tensor], device: torch.device) -> list[Tensor]:
        """Inputs and outputs stay on this device. The outputs are ready when it returns."""
        inputs = {name: feed[name].contiguous() for name in self._inputs}
        if device.type == "cuda":
            # ONNX Runtime computes on a stream of its own, which does not wait for torch's.
            torch.cuda.current_stream(device).synchronize()
        binding = self._session.io_binding()
        place = device.type, device.index or 0
        for name, tensor in inputs.items():
            kind = _ONNX_TYPES[tensor.dtype]
            binding.bind_input(name, *place, kind, tuple(tensor.shape), tensor.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, *place)
        # This waits for the provider's stream before it returns.
        self._session.run_with_iobinding(binding)
        return [_as_tensor(value) for value in binding.get_outputs()]


def _as_tensor(value: Any) -> Tensor:
    """It shares the value's memory. DLPack has only lately had a type for truth values."""
    tensor = torch.from_dlpack(value._ortvalue.to_dlpack())
    return tensor.bool() if value.data_type() == "tensor(bool)" else tensor


def _open(
    model: str | bytes,
    options: Any,
    provider: str,
    settings: dict[str, str],
    skipped: Sequence[str] = (),
) -> Any:
    session = onnxruntime.InferenceSession(
        model,
        options,
        providers=[(provider, settings)],
        enable_fallback=False,
        disabled_optimizers=skipped,
    )
    session.disable_fallback()
    # The CPU's provider is always listed last, even if it may not be used.
    if (providers := session.get_providers()) != list(dict.fromkeys([provider, CPU])):
        raise Unavailable(f"ONNX Runtime would use {' and '.join(providers)}, not {provider} alone")
    return session


def try_provider(provider: str, device: torch.device) -> None:
    """A graph of one operator tells a provider that does not load from a model that it refuses."""
    from onnx import TensorProto, helper

    require(provider)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "trial", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    settings = {"device_id": str(device.index or 0)}
    try:
        _open(model.SerializeToString(), session_options(1), provider, settings)
    except Exception as error:
        raise Unavailable(
            f"{provider} did not load; it needs the libraries of {_LIBRARIES[provider]} that this "
            f"build of ONNX Runtime was made for ({one_line(error)})"
        ) from None
