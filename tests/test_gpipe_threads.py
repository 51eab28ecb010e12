"""torchgpipe behaves as before on the threads that ddlbench keeps for it."""

import threading
import weakref

import pytest
import torch
import torchgpipe
from torch import nn

from ddlbench.implementations import gpipe_threads


class Witness(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        output = x * 2
        self.calls.append((threading.get_native_id(), torch.is_grad_enabled(), weakref.ref(output)))
        return output


@pytest.fixture
def pipeline():
    gpipe_threads.keep_alive()
    stages = nn.Sequential(nn.Linear(2, 2), Witness())
    return torchgpipe.GPipe(stages, [1, 1], devices=["cpu", "cpu"], chunks=2, checkpoint="never")


def test_one_thread_trains_and_evaluates_and_keeps_no_tensor(pipeline):
    for is_training in (False, True, False, True):
        with torch.set_grad_enabled(is_training):
            assert pipeline(torch.ones(4, 2)).requires_grad == is_training
    threads, modes, outputs = zip(*pipeline[1].calls, strict=True)
    assert len(set(threads)) == 1 and threading.get_native_id() not in threads
    assert modes[::2] == (False, True, False, True)
    assert [output() for output in outputs] == [None] * 8


def test_an_error_reaches_the_caller_and_leaves_the_threads_usable(pipeline):
    with pytest.raises(ValueError, match="not a number"):
        pipeline(torch.full([4, 2], torch.nan))
    x = torch.rand(4, 2)
    torch.testing.assert_close(pipeline(x), 2 * pipeline[0](x))
