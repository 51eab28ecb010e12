"""`make gpu-check`: what ddlbench does on this machine's GPU, in one file that a user can send us.

It needs only torch, torchvision and pytest.

    __main__.py       the command line, and the parts with their shares of the time
    check.py          runs the parts one after another, and keeps the file of results up to date
    processes.py      ends whatever a part has started
    privacy.py        takes secrets out of the results
    summary.py        what is printed

Those files load no torch, so no fault of a GPU can stop them. Each part is a process of its own,
which starts in part.py. The parts are in hardware.py, ratios.py, predictions.py and
device_tests.py, and sizes.py says how much work they do.
"""
