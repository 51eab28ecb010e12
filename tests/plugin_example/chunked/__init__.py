"""An implementation that averages the gradient in equal chunks, after the backward pass.

Every ddlbench command imports this file, so it must not import torch.
"""

from ddlbench.core.options import Option
from ddlbench.core.spelling import whole_number
from ddlbench.implementations.descriptions import Description

CHUNKS = Option(
    name="chunks",
    parse=whole_number(at_least=1),
    help="How many all-reduces carry the gradient.",
    default=1,
)

CHUNKED = Description(
    name="chunked",
    summary="an all-reduce of the flattened gradient, in chunks",
    trainer="chunked.trainer:Chunked",
    cost_model="chunked.costs:ChunkedCosts",
    options=("accumulation", "backend", CHUNKS),
)
