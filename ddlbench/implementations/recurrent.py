"""Makes recurrent layers compute in bf16 under bf16 autocast on a GPU.

torch's autocast hands cuDNN's recurrent layers fp16 values, whichever type was asked for. They
would then overflow or lose small gradients, since bf16 training has no loss scaler.
"""

import warnings
from functools import cache
from itertools import product

import torch

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
#: Each has one form for padded sequences, and one for packed sequences.
_FORMS = ("input", "data")


@cache
def keep_in_bf16() -> None:
    """From now on, autocast casts their operands to bf16, and leaves the rest of them alone.

    That holds in every thread, and also for recomputed layers and for stashed or sharded weights.
    torch uses cuDNN for bf16 where it can, and otherwise its own, slower kernels.
    """
    for layer, form in product(_LAYERS, _FORMS):
        operator = getattr(getattr(torch.ops.aten, layer), form)
        torch.library.register_autocast(operator, "cuda", torch.bfloat16)
    # Weights that have just been cast are never in one piece, and the user can do nothing about it.
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
