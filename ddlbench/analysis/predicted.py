"""A released import path. See released.py. Predictions are checked in predictions.py."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ddlbench.analysis.predictions import CheckedPrediction, check_predictions
from ddlbench.analysis.released import PoolView, WorkloadView, section

__all__ = ["section"]

# What follows is for benchmarks/advice.py, until it calls `check_predictions` itself.


class _Pool(SimpleNamespace):
    def __getitem__(self, key: str) -> Any:
        run = self.view.row.first_run
        return {"folder": run.task_folder, "spec": run.task}.get(key) or self.view[key]


@dataclass(frozen=True, kw_only=True)
class Pair(CheckedPrediction):
    pool: Any


def pairs(workloads: list[WorkloadView]) -> list[Pair]:
    return [
        Pair(
            **vars(check),
            pool=_Pool(
                view=PoolView(workload.tables, check.rate),
                rate=check.rate.estimate,
                rates=check.rate.observations,
                layout=check.rate.first_run.mesh,
                peak_bytes=check.peak_bytes,
            ),
        )
        for workload in workloads
        for check in check_predictions([workload.tables])
    ]
