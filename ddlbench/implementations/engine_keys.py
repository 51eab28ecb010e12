"""The devices and precisions that the inference engines refuse. This module loads no torch."""

from ddlbench.core.config import Config


def of_precision(config: Config, name: str, engine_precisions: tuple[str, ...]) -> str | None:
    """This is asked of every implementation. One that is no engine has no `engine_precisions`."""
    if config.precision == "int8" and not (engine_precisions and config.phase == "inference"):
        return f"{name} has no int8; that is for onnxruntime and tensorrt, in phase: inference"
    if engine_precisions and config.precision not in engine_precisions:
        return f"{name} has no {config.precision}; use {' or '.join(engine_precisions)}"
    return None


def of_onnxruntime(config: Config) -> str | None:
    if config.precision == "int8" and config.device == "cuda":
        return "ONNX Runtime's CUDA provider has no int8 convolutions; use tensorrt, or device: cpu"
    return None


def never_run(config: Config) -> str | None:
    """What has to be said beside any figure from an engine on a GPU."""
    if config.device != "cuda":
        return None
    return (
        "ddlbench's own tests have never run TensorRT or ONNX Runtime's CUDA provider, so confirm "
        "these figures with `make gpu-check`."
    )
