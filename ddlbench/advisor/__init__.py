"""Predictions of step time and memory, made from a stored profile. This package loads no torch.

A prediction passes through these files in turn. docs/advice.md explains the arithmetic.

    measurements.py    what a profile task measured, as it is stored
    profile.py         those figures, carried over to other batch sizes, workers and links
    costs.py           `CostModel`, which says what an implementation sends and holds
    data_parallel.py   the cost models of the data-parallel implementations
    pipelines.py       the cost models of the pipeline schedules
    step.py            `predict`, which asks an implementation's cost model

The other files use predictions. partition.py and layouts.py choose a pipeline's cuts and replicas,
search.py ranks the ways to run a workload, and launches.py forecasts the tasks of a study.
"""
