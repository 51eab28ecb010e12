"""What the advice from a profile and the advice for a kind of hardware both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ddlbench.advisor import variations
from ddlbench.advisor.profile import SLOW_LINK_FACTOR
from ddlbench.advisor.step import Prediction
from ddlbench.analysis.tables import Number, figure, predicted, with_interval
from ddlbench.core import compression
from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.core.mesh import Mesh
from ddlbench.core.records import Record

_SETTINGS = ("precision", "lora", "sequence_length", "batch_size", "scaling")
ONLY_LOSSY = (
    "Only lossy compression is left here, and that is never recommended on speed alone. Add "
    "compression: none, and run the study with a target."
)
LOSSY_COMES_LAST = (
    "Lossy compression may need more steps, so it comes after the others, however fast it is. A "
    "study with a `target` ranks it on time to that target."
)


def tokens_per_sample(data: Data) -> int | None:
    if data.has_target_texts:
        # A run counts both sides without their padding, and only synthetic sentences have none.
        return data.shape[0] + data.label_shape[0] if data.kind == "noise" else None
    return data.shape[0] if data.is_text else None


def rate_with_range(config: Config, prediction: Prediction) -> Number | None:
    shortest, longest = prediction.seconds_range
    batch = config.global_batch
    return predicted(with_interval((batch / prediction.seconds, batch / longest, batch / shortest)))


def record(
    config: Config, mesh: Mesh, prediction: Prediction, data: Data, measured_seconds: float | None
) -> Record:
    """One object of `--format json`. Its names are those of the result columns."""
    seconds = measured_seconds or prediction.seconds
    rate, tokens = config.global_batch / seconds, tokens_per_sample(data)
    settings = config.settings()
    return {
        "implementation": config.implementation,
        "model": config.model,
        "dataset": config.dataset,
        "workers": config.workers,
        "nodes": config.nodes,
        "global_batch": config.global_batch,
        **{name: settings.get(name) for name in (*_SETTINGS, *variations.VARIED_KEYS)},
        "pipeline_schedule": settings.get("pipeline_schedule"),
        "compression": compression.method_of(config),
        "powersgd_rank": settings.get("powersgd_rank"),
        "lossy": compression.is_lossy(config),
        "layout": mesh.name if config.layout else None,
        "cuts": mesh.cuts or None,
        "step_seconds": seconds,
        "step_seconds_range": None if measured_seconds else list(prediction.seconds_range),
        "samples_per_second": rate,
        "tokens_per_second": tokens and tokens * rate,
        "is_measured": bool(measured_seconds),
        "peak_memory_bytes": round(prediction.memory_bytes),
        "peak_memory_bytes_range": [round(size) for size in prediction.memory_range],
        "held_bytes": round(prediction.held_bytes),
        "fits": bool(measured_seconds) or prediction.fits,
        "limited_by": prediction.limit if measured_seconds or prediction.fits else "memory",
    }


def bit_rate(bytes_per_second: float) -> str:
    rate = 8 * bytes_per_second
    return f"{figure(rate / 1e9)} Gbit/s" if rate >= 1e9 else f"{figure(rate / 1e6)} Mbit/s"


class LinkEffect(NamedTuple):
    name: str
    nodes: int
    rate: float
    rate_on_slow_links: float


def link_notes(rows: Sequence[LinkEffect], nominal: float, share: float) -> Iterator[str]:
    """How much rests on a rate between nodes that nobody has measured."""
    crossing = [row for row in rows if row.nodes > 1]
    if not crossing:
        return
    best = max(crossing, key=lambda row: row.rate)
    text = (
        f"Between nodes, {share:.0%} of a nominal {bit_rate(nominal)} is assumed to carry data. If "
        f"that were {SLOW_LINK_FACTOR} times less, {best.name} would lose "
        f"{1 - best.rate_on_slow_links / best.rate:.0%} of its rate"
    )
    other = max(rows, key=lambda row: row.rate_on_slow_links)
    if other.rate_on_slow_links > 1.1 * best.rate_on_slow_links:
        text += f", and {other.name} would lead"
    yield f"{text}. Measured links would replace the assumption; see --links."
