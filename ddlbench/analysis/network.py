"""What a study of collectives found."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ddlbench.analysis import statistics
from ddlbench.analysis.summary import Pool, Workload, bracketed, spelt
from ddlbench.analysis.tables import Table, figure, group, with_interval
from ddlbench.core.records import Record

if TYPE_CHECKING:
    from ddlbench.analysis.figures import Figure


def _points(pool: Pool) -> list[list[Record]]:
    """The repeats of each collective and size."""
    points = (point for run in pool.runs for point in run["outcome"]["measurements"])
    return group(points, lambda point: (point["collective"], point["bytes"]))


def _estimate(repeats: list[Record], key: str, scale: float) -> statistics.Estimate:
    return statistics.geometric_mean([point[key] for point in repeats]).times(scale)


def _name(workload: Workload, pool: Pool) -> str:
    own = f"{pool['implementation']} over {pool['backend']}"
    return bracketed(own, str(pool.settings.get("environment_id", "")), workload.origin)


def _where(pool: Pool) -> str:
    return f"{pool['workers']} workers on {pool['nodes']} node{'s' * (pool['nodes'] > 1)}"


def table(workload: Workload) -> Table:
    rows: list[dict[str, Any]] = []
    for pool in workload.pools:
        for sizes in group(_points(pool), lambda repeats: repeats[0]["collective"]):
            largest = f"{figure(sizes[-1][0]['bytes'] / 2**20)} MiB"
            rate = _estimate(sizes[-1], "bus_bytes_per_second", 1e-6)
            rows.append(
                {
                    "engine": _name(workload, pool),
                    "on": _where(pool),
                    "collective": sizes[0][0]["collective"],
                    "smallest message, ms": with_interval(_estimate(sizes[0], "seconds", 1e3)),
                    f"bus MB/s at {largest}": with_interval(rate),
                    "note": pool.caveat,
                }
            )
    return Table(rows, "collectives")


def sentences(workload: Workload) -> list[str]:
    found = []
    for pool in workload.pools:
        for sizes in group(_points(pool), lambda repeats: repeats[0]["collective"])[:1]:
            latency = with_interval(_estimate(sizes[0], "seconds", 1e3))
            rate = with_interval(_estimate(sizes[-1], "bus_bytes_per_second", 1e-6))
            found.append(
                f"With {_name(workload, pool)} and {_where(pool)}, the smallest "
                f"{sizes[0][0]['collective']} takes {latency} ms, and the largest has a bus "
                f"bandwidth of {rate} MB/s."
            )
    return found


def figures(workloads: list[Workload]) -> Iterator["Figure"]:
    from ddlbench.analysis import charts

    for title, key, scale, unit, y_scale in (
        ("Latency", "seconds", 1e3, "ms", "log"),
        ("Algorithm bandwidth", "algorithm_bytes_per_second", 1e-6, "MB/s", "linear"),
        ("Bus bandwidth", "bus_bytes_per_second", 1e-6, "MB/s", "linear"),
    ):
        rows = [
            {"model": "", "dataset": "", "implementation": pool["implementation"], "note": ""}
            | dict.fromkeys(["series", "name"], _name(workload, pool))
            | {
                "panel": f"{bracketed(repeats[0]['collective'], spelt(workload.settings))}\n"
                + _where(pool)
            }
            | {
                "x": repeats[0]["bytes"],
                "repeats": len(repeats),
                **_estimate(repeats, key, scale)._asdict(),
            }
            for workload in workloads
            for pool in workload.pools
            for repeats in _points(pool)
        ]
        if rows:
            notes = "Geometric means of the repeats, with 95% intervals. The values were checked."
            yield charts.points(
                rows, f"{title} against message size", notes, unit, "message size", 2, True, y_scale
            )
