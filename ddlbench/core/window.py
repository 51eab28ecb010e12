"""What a run's timed window has to be like. Planning aims for it, and the analysis checks it."""

import math

#: A shorter window is flagged. In it, a pause of some milliseconds changes the rate, and the GPUs'
#: sensors have too few readings.
SHORTEST_SECONDS = 1
#: The leading digits of a round number of steps.
_ROUND_NUMBERS = (1, 1.5, 2, 3, 5, 7, 10)


def rounded_up(count: float) -> int:
    """The next of 1, 2, 3, 5, 7, 10, 15, 20, 30 and so on."""
    return min(number for number in _round_numbers_near(count) if number >= count)


def rounded_down(count: float) -> int:
    return max((number for number in _round_numbers_near(count) if number <= count), default=1)


def _round_numbers_near(count: float) -> list[int]:
    power_of_ten = 10 ** math.floor(math.log10(max(count, 1)))
    return [int(digits * power_of_ten) for digits in _ROUND_NUMBERS]
