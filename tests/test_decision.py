"""The ratios against an independent analysis of variance, and the verdicts by seeded simulation.

benchmarks/decisions.py makes more and larger simulations.
"""

import math

import decisions
import numpy as np
import pytest
from decisions import EQUALS, KINDS_OF_NOISE, ONE_LEADER
from scipy import stats

from ddlbench.analysis import statistics
from ddlbench.analysis.contrasts import Contrasts, Sample
from ddlbench.analysis.decision import EQUIVALENT, FASTER, UNDECIDED, Decision


def samples(*rates):
    return [Sample(values, range(len(values))) for values in rates]


def test_configurations_that_are_equally_noisy_get_the_pooled_t_interval():
    first, second = [100, 110, 121], [50, 60.5, 55]
    pooled = stats.ttest_ind(np.log(first), np.log(second)).confidence_interval()
    ratio = Contrasts(samples(first, second)).between(0, 1).ratio()
    assert ratio == pytest.approx([2, *np.exp(pooled)])


def test_two_configurations_on_a_drifting_machine_get_the_paired_t_interval():
    first, second = [100, 150, 80, 120, 200], [90, 139, 71, 110, 178]
    paired = stats.ttest_rel(np.log(first), np.log(second)).confidence_interval()
    assert Contrasts(samples(first, second)).between(0, 1).ratio()[1:] == pytest.approx(
        np.exp(paired)
    )


def test_later_repeats_on_a_slower_machine_do_not_count_against_those_that_made_them():
    speeds = [1, 1, 0.5, 0.5, 0.5]
    luck = iter(np.random.default_rng(0).lognormal(0, 0.01, 20))
    rates = [[rate * speed * next(luck) for speed in speeds] for rate in (120, 118)]
    rates.append([100 * speed * next(luck) for speed in speeds[:2]])
    contrasts = Contrasts(samples(*rates))

    owners = [owner for owner, values in enumerate(rates) for _ in values]
    repeats = [repeat for values in rates for repeat in range(len(values))]
    design = np.hstack([np.eye(3)[owners], np.eye(5)[repeats][:, 1:]])
    fitted, *_ = np.linalg.lstsq(design, np.log(np.concatenate(rates)), rcond=None)
    ratio = contrasts.between(0, 2).ratio()
    assert ratio.value == pytest.approx(math.exp(fitted[0] - fitted[2]))
    assert ratio.low < 1.2 < ratio.high and contrasts.is_adjusted


def test_a_noisy_configuration_is_not_made_quiet_by_the_others():
    noisy, quiet = [70, 100, 140], [100, 100.1, 99.9]
    shared = Contrasts(samples(noisy, *[quiet] * 7)).between(0, 1).ratio()
    welch = statistics.ratio(noisy, quiet)
    assert math.log(shared.high / shared.low) > 0.8 * math.log(welch.high / welch.low)


def test_an_erratic_configuration_does_not_blur_the_others():
    rates = samples([110, 111, 109], [100, 99, 101], [80, 81, 79], [10, 40, 20])
    assert Contrasts(rates).between(0, 1).ratio().low > 1.07


@pytest.mark.parametrize(
    ("rival", "margin", "verdict"),
    [
        ([80, 81, 79], 0.05, FASTER),
        ([100, 99, 101], 0.05, EQUIVALENT),
        ([100, 99, 101], 0.01, UNDECIDED),
        ([97.6, 97, 97.3], 0.05, EQUIVALENT),  # The lead is certain, and does not matter.
        ([80, 81, 79], 0.3, EQUIVALENT),
        ([60, 100, 150], 0.05, UNDECIDED),
        ([10], 0.05, UNDECIDED),
    ],
)
def test_the_three_verdicts(rival, margin, verdict):
    assert Decision(samples([100, 101, 99.5], rival), margin, False).verdict == verdict


def test_the_repeats_that_are_said_to_decide_it_do():
    def rates(mean, count):
        spread = np.linspace(-1, 1, count)
        return mean * np.exp(0.1 * spread / spread.std(ddof=1))

    def decision(count):
        return Decision(samples(rates(110, count), rates(100, count)[::-1]), 0.05, False)

    needed = decision(3).repeats_needed(1)
    assert (decision(needed).verdict, decision(needed - 3).verdict) == (FASTER, UNDECIDED)


def test_a_round_has_only_the_leader_and_rivals_that_can_change_the_answer():
    rates = samples([50, 52], [100, 108], [20, 21], [103, 98])
    assert Decision(rates, 0.05, True).next_round() == ([1, 3], 1)
    assert Decision(rates[:3], 0.05, True).next_round() == ([], 0)


@pytest.mark.parametrize("kind", KINDS_OF_NOISE)
def test_intervals_hold_with_unequal_noise(kind):
    overall, noisiest = decisions.coverage(KINDS_OF_NOISE[kind], repeats=3, count=600)
    assert overall >= 0.93 and noisiest >= 0.89


def test_a_lead_of_15_percent_is_found_with_half_the_launches():
    ends = decisions.studies(ONE_LEADER, None, 400)
    assert decisions.share_won(ends, by=0) >= 0.95
    fixed_launches = 8 * decisions.fixed_repeats_needed(ONE_LEADER, 400, start=5)
    assert decisions.mean_launches(ends) <= fixed_launches / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count"), [("2 equals", 1000), ("2 equals, and 6 far behind", 500), ("8 equals", 60)]
)
def test_equals_have_a_winner_at_most_5_times_in_100_despite_the_looks(kind, count):
    assert decisions.share_won(decisions.studies(EQUALS[kind], None, count)) <= 0.05


@pytest.mark.parametrize("repeats", [3, 10])
def test_equals_have_a_winner_at_most_5_times_in_100_with_fixed_repeats(repeats):
    assert decisions.share_won(decisions.studies(EQUALS["2 equals"], repeats, 2000)) <= 0.05
