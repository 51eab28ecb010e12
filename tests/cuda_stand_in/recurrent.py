"""The recurrent layers, whose CUDA kernels have no counterpart on the CPU."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only


def _layer(name, *arguments):
    """Under any autocast, torch gives cuDNN fp16. See its aten/src/ATen/cudnn/AutocastRNN.cpp."""
    if torch.is_autocast_enabled("cuda"):
        arguments = tree_map_only(torch.Tensor, torch.Tensor.half, arguments)
    with torch.autocast("cuda", enabled=False):
        return getattr(torch.ops.aten, name).input.decompose(*arguments)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_state, state_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    from_input, from_state = _biased(from_input, input_bias), _biased(from_state, state_bias)
    reset, keep, _ = (from_input + from_state).sigmoid().chunk(3, dim=1)
    candidate = (from_input.chunk(3, dim=1)[2] + reset * from_state.chunk(3, dim=1)[2]).tanh()
    return candidate + keep * (state - candidate), from_input


def _biased(gates, bias):
    return gates if bias is None else gates + bias


#: They are made of other operators, so autograd finds their gradients. The last result of a cell
#: is a workspace, which only CUDA's own backward kernel would read.
KERNELS = {
    "lstm.input": partial(_layer, "lstm"),
    "gru.input": partial(_layer, "gru"),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
