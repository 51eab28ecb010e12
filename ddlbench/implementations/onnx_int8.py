"""Static quantisation of an ONNX file to 8 bits, and counting what it has really changed."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx

from ddlbench.core.errors import Unsupported, one_line
from ddlbench.implementations.onnx_sessions import onnxruntime, session_options

_PRODUCTS = ("Conv", "Gemm", "MatMul")
#: These stay in integers if their input is, which saves converting it there and back.
_BETWEEN_PRODUCTS = ("Relu", "Clip", "MaxPool", "GlobalAveragePool", "Add")
#: The operators that a convolution or a matrix product may become in a graph that is run.
_IN_INTEGERS = (
    "QLinearConv",
    "QLinearMatMul",
    "QGemm",
    "ConvInteger",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
)
_IN_FLOATS = (
    *_PRODUCTS,
    "ConvTranspose",
    "Einsum",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "MatMulNBits",
    "NhwcFusedConv",
    "GRU",
    "LSTM",
    "RNN",
)
#: TensorRT takes only signed integers with a zero point of 0, and only biases that are floats.
#: It fuses each product with the quantisation of the next one's input.
_FOR_TENSORRT = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "QuantizeBias": False,
    "AddQDQPairToWeight": True,
    "DedicatedQDQPair": True,
    "OpTypesToExcludeOutputQuantization": list(_PRODUCTS),
}
#: On a CPU, a matrix product can go from integers straight to floats, so logits are not rounded.
_FOR_CPU = {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]}
Feed = dict[str, np.ndarray]


class _Reader:
    def __init__(self, feeds: Iterator[Feed]) -> None:
        self._feeds = feeds

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantise(source: Path, feeds: Iterator[Feed], threads: int, for_tensorrt: bool) -> Path:
    """Write the graph with Q/DQ pairs beside its source. The feeds give the ranges of values."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    if not any(node.op_type in _PRODUCTS for node in graph.node):
        raise Unsupported("it has no convolution or matrix product that can be run in int8")
    _rectify_before_pooling(graph)
    onnx.save(model, source)
    inputs = {value.name for value in graph.input}
    target = source.with_name("int8.onnx")
    try:
        with _calibrating_quietly(threads):
            quantize_static(
                source,
                target,
                _Reader({name: feed[name] for name in inputs} for feed in feeds),
                quant_format=QuantFormat.QDQ,
                op_types_to_quantize=[*_PRODUCTS, *([] if for_tensorrt else _BETWEEN_PRODUCTS)],
                nodes_to_exclude=_other_sums(graph),
                per_channel=True,
                activation_type=QuantType.QInt8 if for_tensorrt else QuantType.QUInt8,
                weight_type=QuantType.QInt8,
                use_external_data_format=True,
                extra_options=dict(_FOR_TENSORRT if for_tensorrt else _FOR_CPU),
            )
    except (MemoryError, OSError, Unsupported):
        raise
    except Exception as error:
        raise Unsupported(f"ONNX Runtime cannot quantise it: {one_line(error)}") from None
    return target


def _rectify_before_pooling(graph: Any) -> None:
    """The order of ReLU and max pooling changes no value. If the pooling comes first, its input
    and its output get different scales, and ONNX Runtime then computes it in floats."""
    uses = Counter(name for node in graph.node for name in node.input)
    uses.update(value.name for value in graph.output)
    for pool, relu in pairwise(graph.node):
        is_pair = (pool.op_type, relu.op_type) == ("MaxPool", "Relu") and pool.output == relu.input
        if is_pair and uses[pool.output[0]] == 1:
            pool.op_type, relu.op_type = "Relu", "MaxPool"
            relu.attribute.extend(pool.attribute)
            del pool.attribute[:]
            for value in [it for it in graph.value_info if it.name == pool.output[0]]:
                graph.value_info.remove(value)  # It has another shape now.


def _other_sums(graph: Any) -> list[str]:
    """Only a sum with a convolution's output is quantised. Another may add an attention mask."""
    convolved = {name for node in graph.node if node.op_type == "Conv" for name in node.output}
    sums = [node for node in graph.node if node.op_type == "Add"]
    return [node.name for node in sums if convolved.isdisjoint(node.input)]


@contextmanager
def _calibrating_quietly(threads: int) -> Iterator[None]:
    """The calibrator takes no options, and would start a thread on every core of the node."""
    options = session_options(threads)
    logging.disable(logging.WARNING)
    try:
        with mock.patch.object(onnxruntime, "SessionOptions", lambda: options):
            yield
    finally:
        logging.disable(logging.NOTSET)


def share_in_integers(optimised: Path) -> float:
    """The share of the convolutions and matrix products that ONNX Runtime runs in integers.

    A product between Q/DQ pairs that it has not fused is still computed in floats.
    """
    kinds = [node.op_type for node in onnx.load(optimised, load_external_data=False).graph.node]
    in_integers = sum(kind in _IN_INTEGERS for kind in kinds)
    return in_integers / max(in_integers + sum(kind in _IN_FLOATS for kind in kinds), 1)


def share_quantised(quantised: Path) -> float:
    """The share of them whose two operands are both quantised, which is what TensorRT is given."""
    nodes = onnx.load(quantised, load_external_data=False).graph.node
    rounded = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    products = [node for node in nodes if node.op_type in _IN_FLOATS]
    return sum(rounded.issuperset(node.input[:2]) for node in products) / max(len(products), 1)
