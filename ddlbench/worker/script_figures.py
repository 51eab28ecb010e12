"""A script's samples over all of its ranks, and what has to be said about that count."""

from collections.abc import Iterator, Sequence

from ddlbench.core.config import Config
from ddlbench.core.outcomes import Outcome
from ddlbench.worker.script_samples import RankSamples

OBSERVED, ASSUMED = "observed", "assumed"
_UNSEEN = "its steps were not seen to take batches from a torch DataLoader"


def samples(
    config: Config, ranks: Sequence[RankSamples | None], signatures: Sequence[str | None]
) -> Outcome:
    """Both lists are by rank. Ranks with equal signatures had the same batches, which count once.

    A rank need not read any batches, if another reads them for it.
    """
    assert config.steps
    by_batches = {
        signature or number: rank
        for number, (rank, signature) in enumerate(zip(ranks, signatures, strict=True))
        if rank
    }
    readers = list(by_batches.values())
    if not readers:
        return _assumed(config)
    total = round(sum(rank.total for rank in readers))
    usual = sum(rank.usual for rank in readers)
    notes = list(_notes(config, readers, usual))
    if len(readers) < sum(rank is not None for rank in ranks):
        notes.append("several ranks read the same batches, which are counted once")
    return Outcome(
        samples=total,
        samples_per_step=total / config.steps,
        global_batch=usual,
        samples_per_epoch=_samples_per_epoch(readers),
        samples_source=OBSERVED,
        samples_note="; ".join(notes) or None,
    )


def _assumed(config: Config) -> Outcome:
    assert config.steps
    batch = config.global_batch
    if not batch:
        note = f"there is no rate, because {_UNSEEN}; set batch_size to the samples of a step"
        return Outcome(samples_note=note)
    return Outcome(
        samples=batch * config.steps,
        samples_per_step=batch,
        global_batch=batch,
        samples_source=ASSUMED,
        samples_note=f"the study's global batch of {batch:,} is assumed, because {_UNSEEN}",
    )


def _notes(config: Config, readers: Sequence[RankSamples], usual: int) -> Iterator[str]:
    if config.global_batch and usual != config.global_batch:
        yield (
            f"a step took {usual:,} samples, not the study's global batch of "
            f"{config.global_batch:,}, and the rate uses what it took"
        )
    first = readers[0]
    if first.seen_until:
        yield f"batches were seen only until step {first.seen_until}; later ones are assumed alike"
    if first.is_counted_by_shape:
        yield "the dataset makes its own batches, so their first dimension is taken as the samples"
    if first.datasets > 1:
        yield f"the samples of {first.datasets} datasets are added up"
    per_epoch = _samples_per_epoch(readers)
    if per_epoch and per_epoch != first.dataset_length:
        yield (
            f"the ranks go through {per_epoch:,} samples in an epoch, although the length of a "
            f"rank's dataset is {first.dataset_length:,}"
        )
    if first.other_batches:
        yield "the timed window includes batches that were not trained on, as in validation"


def _samples_per_epoch(readers: Sequence[RankSamples]) -> int | None:
    """The length of the dataset, unless the ranks' loaders together go through something else."""
    first = readers[0]
    if first.dataset_length is None or first.is_counted_by_shape or first.datasets > 1:
        return None
    if any(rank.batches is None for rank in readers):
        return first.dataset_length
    # Padding, and a last batch that is short or dropped, change this by less than a batch a rank.
    roughly = sum((rank.batches or 0) * rank.largest_batch for rank in readers)
    slack = sum(rank.largest_batch for rank in readers)
    of_own_datasets = sum(rank.dataset_length or 0 for rank in readers)
    for length in (first.dataset_length, of_own_datasets):
        if abs(roughly - length) < slack:
            return length
    if all(rank.sampler_length for rank in readers):
        return sum(rank.sampler_length or 0 for rank in readers)
    return first.dataset_length
