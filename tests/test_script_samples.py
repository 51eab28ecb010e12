"""Counting a script's samples. Real loaders feed loops that keep their own account."""

import itertools
from collections import deque
from contextlib import closing

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddlbench.core.config import Config
from ddlbench.worker import script_figures, script_samples
from ddlbench.worker.script_loaders import LoaderWatch

DATA = torch.arange(47.0)


@pytest.fixture
def count(monkeypatch):
    """Runs a loop, which yields the samples of each step. Gives those, and ddlbench's figures."""
    for name in ("_reset", "_next_index", "__next__"):
        monkeypatch.setattr(_BaseDataLoaderIter, name, getattr(_BaseDataLoaderIter, name))
    steps = []
    watch = LoaderWatch(lambda: len(steps), total_steps=0)
    watch.install()

    def run(loop, warmup_steps, timed_steps):
        steps.clear()
        watch.fetches.clear()
        for samples in itertools.islice(loop, warmup_steps + timed_steps):
            steps.append(samples)
        rank = script_samples.of_rank(watch.fetches, warmup_steps, len(steps))
        config = Config(implementation="script", workers=1, workers_per_node=1, steps=timed_steps)
        return steps[warmup_steps:], script_figures.samples(config, [rank], [None])

    return run


def ahead(batches, depth):
    waiting = deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.popleft()
    yield from waiting


def grouped(batches, size):
    batches = iter(batches)
    while group := list(itertools.islice(batches, size)):
        yield group


def epochs(make):
    while True:
        yield from make()


def steps_of(batches, accumulation=1):
    return (sum(map(len, group)) for group in grouped(batches, accumulation))


def validating(batches, every, validation):
    for number, batch in enumerate(batches, 1):
        yield len(batch)
        if number % every == 0:
            validation()


def loader(batch=5, data=DATA):
    return DataLoader(data, batch)


def breaking_out():
    for number, batch in enumerate(loader()):
        if number == 4:
            return
        yield len(batch)


def one_validation_batch():
    held_out = iter(loader(2, torch.zeros(100)))
    return validating(epochs(loader), 3, lambda: next(held_out))


def irregular():
    batches = epochs(loader)
    return (sum(len(next(batches)) for _ in range(n)) for n in itertools.cycle([1, 1, 3]))


class Nested(IterableDataset):
    def __iter__(self):
        return (sample for batch in loader(20) for sample in batch)


LOOPS = {
    "one ahead": lambda: epochs(lambda: steps_of(ahead(loader(), 1))),
    "four ahead": lambda: epochs(lambda: steps_of(ahead(loader(), 4))),
    "ahead, in epochs of two batches": lambda: epochs(lambda: steps_of(ahead(loader(30), 1))),
    "ahead across epochs": lambda: steps_of(ahead(epochs(loader), 3)),
    "ahead, with accumulation": lambda: epochs(lambda: steps_of(ahead(loader(), 1), 3)),
    "ahead, in epochs of two steps": lambda: epochs(lambda: steps_of(ahead(loader(8), 1), 4)),
    "accumulation across epochs": lambda: steps_of(epochs(loader), 4),
    "a break": lambda: epochs(breaking_out),
    "one step in an epoch": lambda: steps_of(epochs(lambda: loader(47))),
    "a new iterator for each step": lambda: epochs(lambda: [len(next(iter(loader())))]),
    "validation on the same data": lambda: validating(epochs(loader), 4, lambda: list(loader(9))),
    "validation after every step": lambda: validating(epochs(loader), 1, lambda: list(loader(9))),
    "validation, and ahead": lambda: validating(
        epochs(lambda: ahead(loader(), 1)), 3, lambda: list(loader(2, torch.zeros(9)))
    ),
    "one validation batch": one_validation_batch,
    "irregular accumulation": irregular,
    "a loader in a dataset": lambda: steps_of(epochs(lambda: loader(5, Nested()))),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_count_is_exact_wherever_the_window_begins_and_ends(count, loop):
    for warmup_steps, timed_steps in itertools.product((1, 2, 5, 10), range(10, 22)):
        steps, figures = count(LOOPS[loop](), warmup_steps, timed_steps)
        assert figures["samples"] == sum(steps), (warmup_steps, timed_steps)


def test_a_loader_that_is_cycled_is_seen_for_one_epoch(count):
    steps, figures = count(steps_of(itertools.cycle(loader())), 10, 20)
    assert figures["samples"] == sum(steps)
    assert "only until step 10" in figures["samples_note"]


def test_batches_that_were_all_read_beforehand_are_not_taken_as_observed(count):
    _, figures = count(steps_of(itertools.cycle(list(loader()))), 2, 20)
    assert "samples" not in figures


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("starts_with_validation", [False, True])
def test_a_loader_that_only_validates_is_not_taken_for_training(
    count, every, starts_with_validation
):
    def loop():
        # Only this tells a validation before every step from training.
        with torch.set_grad_enabled(every > 1):
            if starts_with_validation:
                list(loader())
            yield from validating(itertools.repeat(DATA), every, lambda: list(loader()))

    with torch.enable_grad(), closing(loop()) as steps:
        assert "samples" not in count(steps, 2, 20)[1]


def test_two_datasets_in_each_step_are_added_up(count):
    other = torch.zeros(100)
    pairs = epochs(lambda: zip(loader(), loader(2, other), strict=False))
    steps, figures = count((len(a) + len(b) for a, b in pairs), 2, 20)
    assert (figures["samples"], figures["samples_per_epoch"]) == (sum(steps), None)
    assert "2 datasets" in figures["samples_note"]


def test_an_epoch_is_what_the_sampler_picks(count):
    subset = DataLoader(DATA, 4, sampler=SubsetRandomSampler(range(30)))
    assert count(steps_of(epochs(lambda: subset)), 2, 20)[1]["samples_per_epoch"] == 30


def test_a_dataset_of_batches_is_counted_by_shape(count):
    batches = DataLoader([torch.zeros(8, 3)] * 6, batch_size=None)
    steps, figures = count(steps_of(epochs(lambda: batches)), 2, 20)
    assert (figures["samples"], figures["samples_per_epoch"]) == (sum(steps), None)
    assert "first dimension" in figures["samples_note"]


@given(st.lists(st.sampled_from([0, 0, 1, 1, 2, 2, 3, 5]), min_size=14, max_size=14))
@example([1, 3, 0, 0, 2, 1, 1, 3, 1, 2, 0, 2, 0, 2])
def test_a_thread_may_read_ahead_at_any_pace(pace):
    """Each step uses one batch. The thread is up to four ahead, and never behind."""
    epoch = [10, 10, 10, 10, 10, 2]
    passes = [script_samples.Pass(dataset=1) for _ in range(4)]
    fetches = []
    for step, wanted in enumerate(pace, 1):
        for number in range(len(fetches), min(max(step, len(fetches) + wanted), step + 4)):
            passed, place = divmod(number, len(epoch))
            for earlier in passes[:passed]:
                earlier.is_exhausted = True
            fetch = script_samples.Fetch(passes[passed], step, epoch[place], is_in_background=True)
            fetches.append(fetch)
    assert script_samples.of_rank(fetches, 2, 14).total == sum((3 * epoch)[2:14])
