"""The cost of reaching the target, in each unit that is known for the site."""

from functools import cache
from pathlib import Path

from ddlbench.analysis.charts import points
from ddlbench.analysis.estimates import ENERGY_TO_TARGET, TIME_TO_TARGET
from ddlbench.analysis.figures import ChartRow, Figure
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.core import folder as folders
from ddlbench.core.outcomes import Prices

_SECONDS_PER_HOUR = 3600
_SUBTITLE = f"{points.GEOMETRIC_MEANS} Set-up, evaluation and queueing are not counted."


def figures(tables: ResultTables) -> list[Figure]:
    prices_in = cache(_prices_by_site)
    by_unit: dict[str, list[ChartRow]] = {}
    for workload in tables.workloads:
        run = workload.first_run
        prices = prices_in(run.study_folder).get(run.site, {})
        for unit, price in _per_device_hour(prices).items():
            by_unit.setdefault(unit, []).extend(
                points.point(time, scale=time.workers / _SECONDS_PER_HOUR * price)
                for time in workload.rows(TIME_TO_TARGET)
            )
        by_unit.setdefault("watt-hours of the GPUs", []).extend(
            points.point(joules, scale=1 / _SECONDS_PER_HOUR)
            for joules in workload.rows(ENERGY_TO_TARGET)
        )
    drawn = []
    for unit, rows in by_unit.items():
        title = f"Cost to the target, in {unit}"
        drawn += points.draw(rows, title=title, subtitle=_SUBTITLE, y=unit)
    return drawn


def _prices_by_site(study: Path) -> dict[str, Prices]:
    return folders.plan(study).get("prices", {})


def _per_device_hour(prices: Prices) -> dict[str, float]:
    """What one device-hour costs, by unit."""
    costs = {
        "device-hours": 1,
        prices.get("currency") or "money": prices.get("price"),
        "billing units": prices.get("billing_units"),
    }
    return {unit: cost for unit, cost in costs.items() if cost}
