"""Which samples each of a script's steps trained on, from the batches that one rank fetched.

A batch is not always used in the step that fetches it. accelerate and Lightning read one batch
ahead, and other wrappers more, so at the start of an epoch a step fetches several, and at its end
none. Nor is every batch trained on: some are for validation, or only for a look at the data.

It uses only the standard library.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean, median_high, median_low
from typing import NamedTuple

#: No thread is expected to get further ahead than this many batches.
_MOST_READ_AHEAD = 256


@dataclass(eq=False, kw_only=True)
class Pass:
    """One iteration over a DataLoader. A length is None if the object has none."""

    #: The id of its dataset.
    dataset: int
    dataset_length: int | None = None
    #: The batches and the samples that its samplers give to this rank.
    batches: int | None = None
    sampler_length: int | None = None
    is_exhausted: bool = False
    #: Whether the dataset makes the batches itself, so that only their shapes tell their sizes.
    is_counted_by_shape: bool = False


class Fetch(NamedTuple):
    """One batch that a DataLoader handed out."""

    source: Pass
    #: The step that was under way, from 1.
    step: int
    samples: int | None
    has_gradients: bool = True
    is_in_background: bool = False


class RankSamples(NamedTuple):
    """What one rank trained on during the timed steps."""

    total: float
    #: The samples of a usual step. An epoch's last step may have fewer.
    usual: int
    #: If the script then went on without a DataLoader, the last step whose batches were seen.
    seen_until: int | None
    is_counted_by_shape: bool
    #: The datasets that feed a usual step.
    datasets: int
    #: The batches that it fetched during the timed steps, but did not train on.
    other_batches: int
    #: These describe the last pass. `largest_batch` is in samples.
    dataset_length: int | None
    batches: int | None
    sampler_length: int | None
    largest_batch: int


def of_rank(fetches: Sequence[Fetch], warmup_steps: int, total_steps: int) -> RankSamples | None:
    """None if the fetches do not show what the steps trained on."""
    fetches = [fetch for fetch in fetches if fetch.step <= total_steps]
    training = _for_training(fetches, total_steps)
    if not training or any(fetch.samples is None for fetch in training):
        return None
    # A loader that training depends on is needed for the first step, and for later ones too.
    if training[0].step > 1 or training[-1].step == 1:
        return None
    by_step = _by_step(training, total_steps)
    sizes = [sum(fetch.samples or 0 for fetch in step) for step in by_step]
    fed = [number for number, size in enumerate(sizes, 1) if size]
    if not fed:
        return None
    longest_gap = max((later - earlier for earlier, later in pairwise(fed)), default=1)
    # `itertools.cycle` keeps the first epoch's batches, and never asks the loader again.
    has_stopped = total_steps - fed[-1] >= longest_gap
    timed = sizes[: fed[-1]] if has_stopped else sizes[warmup_steps:]
    if not any(timed):
        return None
    last = training[-1].source
    return RankSamples(
        total=mean(timed) * (total_steps - warmup_steps) if has_stopped else sum(timed),
        usual=median_high(timed) if all(timed) else round(mean(timed)),
        seen_until=fed[-1] if has_stopped else None,
        is_counted_by_shape=last.is_counted_by_shape,
        datasets=median_low(len({it.source.dataset for it in step}) for step in by_step if step),
        other_batches=_after(warmup_steps, fetches) - _after(warmup_steps, training),
        dataset_length=last.dataset_length,
        batches=last.batches,
        sampler_length=last.sampler_length,
        largest_batch=max(it.samples or 0 for it in training if it.source.dataset == last.dataset),
    )


def _after(step: int, fetches: Sequence[Fetch]) -> int:
    return sum(fetch.step > step for fetch in fetches)


def _for_training(fetches: Sequence[Fetch], total_steps: int) -> list[Fetch]:
    """A pass for training goes on from one step to the next. One for validation lies within one."""
    fetches = [fetch for fetch in fetches if fetch.has_gradients]
    steps_of: dict[Pass, set[int]] = defaultdict(set)
    for fetch in fetches:
        steps_of[fetch.source].add(fetch.step)
    last_in = {fetch.step: fetch.source for fetch in fetches}
    lasting = {source for source, steps in steps_of.items() if len(steps) > 1}
    if not lasting:
        if 2 * len(last_in) < total_steps:
            return []
        # The steps have passes of their own. Each trains on the data that it fetches last.
        return [it for it in fetches if it.source.dataset == last_in[it.step].dataset]

    # A script may also take one validation batch every so many steps, from a pass that lasts.
    frequent = {it for it in lasting if 2 * len(steps_of[it]) > _span(steps_of[it])}
    training = frequent or lasting
    datasets = {source.dataset for source in training}
    busy_steps = {step for source in training for step in steps_of[source]}
    # The run may end in an epoch's first step, before that pass has had the chance to last.
    final_step = max(last_in)
    for source, steps in steps_of.items():
        is_new_epoch = source.dataset in datasets or final_step not in busy_steps
        if steps == {final_step} and is_new_epoch and not source.is_exhausted:
            training.add(source)
    # A thread that reads ahead may get through a short epoch within one step.
    training.update(
        it.source for it in fetches if it.is_in_background and it.source.dataset in datasets
    )
    return [fetch for fetch in fetches if fetch.source in training]


def _span(steps: set[int]) -> int:
    return max(steps) - min(steps) + 1


def _by_step(fetches: Sequence[Fetch], total_steps: int) -> list[list[Fetch]]:
    """The batches that each step trained on.

    Every step takes the same number from those that wait, in order. If no such number explains
    the fetches, each step is taken to use what it fetched.
    """
    fetched: list[list[Fetch]] = [[] for _ in range(total_steps)]
    for fetch in fetches:
        fetched[fetch.step - 1].append(fetch)
    for per_step in _likely_numbers([len(step) for step in fetched[: fetches[-1].step]]):
        # A thread fetches at its own pace, so its usual number may be more than any step could use.
        while fetches[-1].is_in_background and per_step > 1 and _runs_short(per_step, fetched):
            per_step -= 1
        used, backlogs = _taking(per_step, fetched)
        # With too small a number, ever more batches wait. So they may for a while behind a thread,
        # which fills its queue at its own pace.
        allowance = _MOST_READ_AHEAD if fetches[-1].is_in_background else 0
        if backlogs[-1] <= backlogs[0] + allowance:
            return used
    return fetched


def _runs_short(per_step: int, fetched: list[list[Fetch]]) -> bool:
    """Whether a step would find fewer batches than this, other than at the end of an epoch."""
    last_of_pass = {fetch.source: fetch for step in fetched for fetch in step}
    used, _ = _taking(per_step, fetched)
    for batches in used:
        if len(batches) < per_step:
            last = batches[-1] if batches else None
            if (
                last is None
                or not last.source.is_exhausted
                or last_of_pass[last.source] is not last
            ):
                return True
    return False


def _likely_numbers(counts: Sequence[int]) -> list[int]:
    """How many batches a step may use, the likeliest first. `counts` has each step's fetches."""
    first, *later = counts
    frequencies = Counter(later)
    average = round(mean(counts[:-1]))
    if 2 * (frequencies[0] + 1) > len(later):
        numbers = [average]  # The batches come in bursts.
    else:
        most_common = min(frequencies.keys() - {0}, key=lambda it: (-frequencies[it], it))
        # In very short epochs, no step fetches just what it uses. The first reads one more.
        numbers = [most_common, first - 1, average]
    return [number for number in numbers if number > 0]


def _taking(per_step: int, fetched: list[list[Fetch]]) -> tuple[list[list[Fetch]], list[int]]:
    """What each step uses if it takes this many batches, and how many it leaves waiting."""
    waiting: list[Fetch] = []
    used, backlogs = [], []
    for batches in fetched:
        waiting += batches
        # A loop that breaks out of an epoch never uses what it has read ahead.
        latest = {fetch.source.dataset: fetch.source for fetch in waiting}
        kept = [it for it in waiting if it.source.is_exhausted or it.source in latest.values()]
        waiting = kept if len(kept) >= per_step else waiting
        used.append(waiting[:per_step])
        waiting = waiting[per_step:]
        backlogs.append(len(waiting))
        if len(waiting) > backlogs[0] + _MOST_READ_AHEAD:
            break
    return used, backlogs
