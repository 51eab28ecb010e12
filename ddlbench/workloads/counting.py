"""Counting what a GPU would do in one layer's passes, on tensors that need have no values.

Meta tensors know nothing of autocast, and take the slow, general path for attention, dropout and
recurrent layers. So these are replaced here by calls that compute and keep what a GPU's do.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ddlbench.core.sizes import Work
from ddlbench.workloads import nested

#: The functions that CUDA's autocast runs in 16 bits, and the usual ones that it runs in 32.
_IN_16_BITS = {
    *("linear", "bilinear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "prelu"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"),
}
_IN_32_BITS = {
    *("softmax", "log_softmax", "layer_norm", "group_norm", "norm", "normalize", "softplus"),
    *("exp", "log", "log1p", "pow", "__pow__", "rsqrt", "reciprocal", "sum", "cumsum", "logsumexp"),
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits"),
    *("interpolate", "grid_sample", "cosine_similarity", "cdist", "tensordot", "scatter_add"),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
#: These start no kernel, although torch does not count them as views.
_WITHOUT_KERNEL = ("empty", "new_empty", "_unsafe_view", "detach_", "lift_fresh", "_local_scalar")
#: These read only as much of their first argument as they return.
_LOOK_UPS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
#: BatchNorm reads its input once for the statistics and once more for the result.
_BATCH_NORM_TRAFFIC = 1.5
#: The backward pass of fused attention computes the scores again, besides four other products.
_ATTENTION_BACKWARD_FLOPS = 2.5


class Counted(NamedTuple):
    forward: Work[float]
    backward: Work[float]
    kept_bytes: int
    #: The most that was allocated at once, including what was kept and the weights' gradients.
    peak_bytes: int
    #: Whether the result, and the input, are among what was kept.
    keeps_result: bool
    keeps_input: bool
    #: It has the shape of the layer's first result.
    result: Tensor


class Tally(TorchDispatchMode):
    """Adds up the work of each kernel, and follows the memory that the kernels allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.forward: dict[str, float] = defaultdict(float)
        self.backward: dict[str, float] = defaultdict(float)
        self.current: dict[str, float] = self.forward
        self.peak_bytes = 0
        #: What is kept for the backward pass. Holding a storage stops its id from being reused.
        self.kept: dict[int, torch.UntypedStorage] = {}
        self._allocated: dict[int, int] = {}

    def restart(self) -> None:
        """What has been done so far does not count."""
        self.forward.clear()
        self.kept.clear()
        self._allocated.clear()
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view:
            return result
        given, made = _dense((args, kwargs)), _dense(result)
        self._note_allocations(given, made)
        if name.startswith(_WITHOUT_KERNEL) or not made:
            return result
        moved = sum(map(_touched_bytes, [*(made if name in _LOOK_UPS else given), *made]))
        self.current["moved_bytes"] += moved * (_BATCH_NORM_TRAFFIC if "batch_norm" in name else 1)
        self.current["kernels"] += 1
        if formula := flop_registry.get(func.overloadpacket):
            kind = "convolution_flops" if "convolution" in name else "matrix_flops"
            self.current[kind] += formula(*args, **kwargs, out_val=result)
        return result

    def _note_allocations(self, given: list[Tensor], made: list[Tensor]) -> None:
        existing = set(map(_storage_id, given))
        for tensor in made:
            identity = _storage_id(tensor)
            if identity not in existing and identity not in self._allocated:
                storage = tensor.untyped_storage()
                self._allocated[identity] = storage.nbytes()
                weakref.finalize(storage, self._allocated.pop, identity, None)
        self.peak_bytes = max(self.peak_bytes, sum(self._allocated.values()))


def count(
    forward: Callable[[Tally], Sequence[Tensor]],
    weights: Iterable[Tensor],
    x: Any,
    autocasts: bool = False,
) -> Counted:
    """`forward` runs a layer on `x`, and gives the tensors at which its backward pass starts."""
    weights = list(weights)
    not_activations = set(map(_storage_id, _dense(weights)))
    tally = Tally()
    kept = tally.kept

    def keep(tensor: Tensor) -> Tensor:
        if _dense(tensor) and _storage_id(tensor) not in not_activations:
            kept[_storage_id(tensor)] = tensor.untyped_storage()
        return tensor.detach()

    keeping = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with tally, keeping, _AsOnGpu(tally, autocasts).entered():
        results = forward(tally)
    tally.current = tally.backward
    roots = [result for result in results if result.requires_grad]
    leaves = [it for it in (*weights, *nested.tensors(x)) if it.requires_grad]
    if roots and leaves:
        with tally:
            gradients = [torch.empty_like(root) for root in roots]
            torch.autograd.grad(roots, leaves, gradients, allow_unused=True)
    return Counted(
        forward=_as_work(tally.forward),
        backward=_as_work(tally.backward),
        kept_bytes=sum(storage.nbytes() for storage in kept.values()),
        peak_bytes=tally.peak_bytes,
        keeps_result=_storage_id(results[0]) in kept,
        keeps_input=isinstance(x, Tensor) and _storage_id(x) in kept,
        result=results[0].detach().requires_grad_(results[0].requires_grad),
    )


def _as_work(counts: dict[str, float]) -> Work[float]:
    return Work(**{member.name: counts[member.name] for member in fields(Work)})


def _dense(value: Any) -> list[Tensor]:
    return [tensor for tensor in nested.tensors(value) if tensor.layout == torch.strided]


def _storage_id(tensor: Tensor) -> int:
    """The storages of meta tensors have no address."""
    return tensor.untyped_storage()._cdata


def _touched_bytes(tensor: Tensor) -> int:
    """An expanded tensor is smaller in memory than its shape says."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def floats_in(dtype: torch.dtype, value: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return nested.map_tensors(cast, value)


class _AsOnGpu(TorchFunctionMode):
    def __init__(self, tally: Tally, autocasts: bool) -> None:
        super().__init__()
        self.tally = tally
        self.autocasts = autocasts

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A mode does not see the calls within torch's own functions, such as that of attention
        within nn.MultiheadAttention."""
        with (
            self,
            mock.patch.object(functional, "scaled_dot_product_attention", self._attention),
            # A recurrent layer takes 16-bit inputs only under torch's own autocast.
            mock.patch.object(torch.nn.RNNBase, "check_input", lambda *_: None),
        ):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if self.autocasts and (name in _IN_16_BITS or name in _IN_32_BITS):
            dtype = torch.bfloat16 if name in _IN_16_BITS else torch.float32
            args, kwargs = floats_in(dtype, (args, kwargs))
        if func is functional.dropout and kwargs["training"] and kwargs["p"] > 0:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if name in _RECURRENT and isinstance(args[3], bool):
            return self._recurrent(*args)
        return func(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        """The fused kernels never store the scores, and skip the half that causality masks."""
        if self.autocasts:
            query, key, value = floats_in(torch.bfloat16, (query, key, value))
        flops = 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        shape = [*query.shape[:-1], value.shape[-1]]
        # The result has its heads last in memory, so that joining them makes no copy.
        is_swapped = len(shape) == 4
        if is_swapped:
            shape[1], shape[2] = shape[2], shape[1]
        kernel = _Kernel(
            kind="attention_flops",
            flops=flops / 2 if is_causal else flops,
            backward_multiple=_ATTENTION_BACKWARD_FLOPS,
            shape=shape,
        )
        result = _Fused.apply(self.tally, kernel, query, key, value)
        return result.transpose(1, 2) if is_swapped else result

    def _recurrent(self, x: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
        """cuDNN runs all the steps from one call, and keeps the gates of each."""
        _, _, _, _, is_bidirectional, _ = options
        states = nested.tensors(state)
        matrices = [weight for weight in weights if weight.dim() == 2]
        tokens = x.shape[0] * x.shape[1]
        kernel = _Kernel(
            kind="matrix_flops",
            flops=2 * tokens * sum(matrix.numel() for matrix in matrices),
            backward_multiple=2,
            shape=[*x.shape[:2], states[0].shape[-1] * (2 if is_bidirectional else 1)],
            more_kept=tokens * sum(len(matrix) for matrix in matrices),
        )
        result = _Fused.apply(self.tally, kernel, x, *weights)
        last = result.flatten()[0]
        return result, *(it + last for it in states)


class _Kernel(NamedTuple):
    kind: str
    flops: float
    #: The FLOPs of the backward pass, as a multiple of those.
    backward_multiple: float
    shape: list[int]
    #: How many values it keeps besides its inputs and its result.
    more_kept: int = 0


class _Fused(torch.autograd.Function):
    """Stands for a fused kernel. Its results are zeros."""

    @staticmethod
    def forward(context: Any, tally: Tally, kernel: _Kernel, *inputs: Tensor) -> Tensor:
        result = inputs[0].new_zeros(kernel.shape)
        tally.forward[kernel.kind] += kernel.flops
        context.tally = tally
        context.kernel = kernel
        context.save_for_backward(result, inputs[0].new_empty(kernel.more_kept), *inputs)
        return result

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        kernel = context.kernel
        context.tally.backward[kernel.kind] += kernel.flops * kernel.backward_multiple
        return None, None, *map(torch.zeros_like, context.saved_tensors[2:])
