"""Building a translation model by its name."""

from torch import nn

from ddlbench.core.data import Data
from ddlbench.core.errors import Unsupported
from ddlbench.workloads.translation import gnmt, transformer


def build(name: str, data: Data) -> nn.Module:
    if not data.is_translation:
        raise Unsupported(f"{name} takes pairs of sentences, as in train.en and train.de")
    if name in gnmt.SIZES:
        return gnmt.GNMT(gnmt.SIZES[name], data.classes)
    return transformer.Transformer(transformer.SIZES[name], data.classes)
