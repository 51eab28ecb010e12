"""The figures that are fitted to measurements, and the errors that remain.

benchmarks/clusters fits the constants and measures the errors on GPUs. The errors on
the CPU are from benchmarks/advice.py. docs/performance.md has both.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Constants:
    """What real GPUs and links achieve of the figures on their data sheets."""

    #: The shares of the rate of a large matrix product that these kinds of kernel reach on the
    #: units for matrices.
    attention_share: float = 0.5
    convolution_share: float = 0.31
    #: The share of the memory's bandwidth that a kernel reaches.
    bandwidth_share: float = 0.85
    #: The time for which each kernel leaves a GPU partly idle, as it starts and ends.
    kernel_seconds: float = 5e-6
    #: The host's time to issue one operation of eager PyTorch.
    launch_seconds: float = 25e-6
    #: The host's time for each all-reduce among tensor slices, with the layers' own bookkeeping.
    slice_seconds: float = 700e-6
    #: The time to start one collective, however few its workers.
    collective_seconds: float = 70e-6
    #: The shares of their nominal rates that NCCL gets from the links within and between nodes.
    within_share: float = 0.76
    network_share: float = 0.5
    #: What CUDA, its libraries and NCCL take, as a share of the GPU's memory. They keep state for
    #: every multiprocessor, so they take more of a larger GPU.
    runtime_share: float = 0.043
    #: What the caching allocator reserves beyond the tensors, as a share of them.
    allocator_share: float = 0.17


class Range(NamedTuple):
    low: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)


class Errors(NamedTuple):
    """What measured figures have been, as multiples of their predictions."""

    seconds: Range
    memory: Range


#: These are the largest errors in benchmarks/advice.py.
FROM_CPU_PROFILE = Errors(seconds=Range(0.76, 1.45), memory=Range(0.97, 1.03))
#: The others go from the 10th to the 90th percentile, where each source of runs counts the same.
#: Those of time leave out Ultra-Scale's pipelines that cross nodes.
_GPU_MEMORY = Range(0.9, 1.21)
FROM_GPU_PROFILE = Errors(seconds=Range(0.87, 1.1), memory=_GPU_MEMORY)
FROM_CATALOGUE_ON_ONE_NODE = Errors(seconds=Range(0.97, 1.26), memory=_GPU_MEMORY)
FROM_CATALOGUE_ON_SEVERAL_NODES = Errors(seconds=Range(0.91, 2.25), memory=_GPU_MEMORY)
