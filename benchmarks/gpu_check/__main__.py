"""Check ddlbench on this machine's GPU, and write one file of results that you can send us."""

import argparse
import sys
import time
from pathlib import Path

from gpu_check.check import Part, check

# Most of the time goes into starting Python processes that import torch, and of these 15 launches,
# 12 also make a CUDA context. A second GPU adds one launch to the tests, and so does each optional
# framework. The work is an estimate for an A100, cuDNN's search included; it was not measured.
#
#     part          launches                                      work   at 10 s a launch   share
#     hardware      1                                              0 s               10 s    40 s
#     bare loop     2: the part, and one for both loops           20 s               40 s    80 s
#     tutorial      5: the part, and two rounds of two runs       20 s               70 s   105 s
#     predictions   4: the part, the profile and two runs         35 s               75 s   110 s
#     tests         3: pytest, one worker and the standing ranks  55 s               85 s   130 s
#     in all        15                                           130 s              280 s   465 s
#
# So it all fits while a launch takes up to 22 s. The first launch has the most to spare, because it
# reads torch from a cold disk. The tests come last, where they get the time that the others leave.
PARTS = (
    Part(name="hardware", function="gpu_check.hardware:describe", share=40),
    Part(name="bare_loop", function="gpu_check.ratios:bare_loop", share=80),
    Part(name="tutorial", function="gpu_check.ratios:tutorial", share=105),
    Part(name="predictions", function="gpu_check.predictions:compare", share=110),
    Part(name="tests", function="gpu_check.device_tests:run", share=130),
)
#: The rest of the eight minutes is for stopping the last part and deleting the scratch files.
SECONDS = 465


def _seconds(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of seconds above 0")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="make gpu-check", usage='make gpu-check OPTIONS="..."', description=__doc__
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results", time.strftime("gpu-check-%Y%m%d-%H%M%S.json")),
        metavar="FILE",
        help="a new file for the results (default: results/gpu-check-DATE-TIME.json)",
    )
    parser.add_argument(
        "--small",
        action="store_true",
        help="use small models and few steps, to try the check itself; no target is then judged",
    )
    parser.add_argument(
        "--tests",
        default="",
        metavar="EXPRESSION",
        help="run only the device tests that match, as with pytest's -k",
    )
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=SECONDS,
        help="the time limit of all parts together (default: %(default)s)",
    )
    options = parser.parse_args()
    return check(PARTS, options.out, options.seconds, is_small=options.small, tests=options.tests)


if __name__ == "__main__":
    sys.exit(main())
