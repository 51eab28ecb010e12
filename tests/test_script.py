"""Users' scripts, run by the real launcher and worker. Each keeps its own account of its steps."""

import re
import textwrap

import psutil
import pytest
from helpers import processes_in
from user_scripts import DESCRIBE, SAMPLES, STEPS, WARMUP_STEPS, run_script, seen_by, trained

pytestmark = pytest.mark.slow
TOTAL = WARMUP_STEPS + STEPS

LOOPS = {
    "short last batches": "train(join(), epochs(loader(10)))",
    "a new loader for each epoch": """
        train(join(), (batch for _ in itertools.count() for batch in loader(10)))
    """,
    "accumulation": """
        model, batches = join(), epochs(loader(4))
        optimizer = sgd(model)
        while True:
            parts = [next(batches)[0] for _ in range(3)]
            for x in parts:
                model(x).sum().backward()
            note(sum(map(len, parts)))
            optimizer.step()
    """,
    "a GAN": """
        generator = join()
        critic = DDP(nn.Linear(4, 1))
        first, second = sgd(critic), sgd(generator)
        for (x,) in epochs(loader(10)):
            critic(generator(x)).sum().backward()
            note(len(x))
            first.step()
            second.step()
    """,
    "ZeRO around a subclass": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        class Mine(torch.optim.SGD):
            def step(self, closure=None):
                return super().step(closure)
        model = join()
        sgd(model)  # torch now calls the hooks for the base class too.
        zero = ZeroRedundancyOptimizer(model.parameters(), Mine, lr=0.01)
        train(model, epochs(loader(10)), zero.step)
    """,
    "a GradScaler that skips updates": """
        model, scaler = join(), torch.amp.GradScaler("cpu")
        optimizer = sgd(model)
        for number, (x,) in enumerate(epochs(loader(10))):
            optimizer.zero_grad()
            scaler.scale(model(x).mean() * (float("inf") if number % 3 else 1)).backward()
            note(len(x))
            scaler.step(optimizer)
            scaler.update()
    """,
    "a look at the data, and validation": """
        model = join()
        next(iter(loader(7)))
        def batches():
            while True:
                yield from loader(10)
                for _ in DataLoader(DATA, 25):
                    pass
        train(model, batches())
    """,
    "a thread that reads ahead of persistent workers": """
        import queue, threading
        model, ready = join(), queue.Queue(3)
        batches = loader(10, num_workers=1, persistent_workers=True)
        iter(batches)
        threading.Thread(target=lambda: [ready.put(it) for it in epochs(batches)]).start()
        train(model, iter(ready.get, None))
    """,
    "sequences first, and gradients summed by hand": """
        dist.init_process_group("gloo")
        model = nn.Linear(6, 4)
        optimizer = sgd(model)
        collate = lambda samples: torch.stack([x for (x,) in samples], dim=1)
        for x in epochs(loader(10, collate_fn=collate)):
            model(x.T).sum().backward()
            dist.all_reduce(model.weight.grad)
            note(x.shape[1])
            optimizer.step()
    """,
    "FSDP": """
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        train(fully_shard(nn.Linear(6, 4)), epochs(loader(10)))
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_steps_and_samples_are_those_of_the_scripts_own_account(tmp_path, loop):
    run = run_script(tmp_path, LOOPS[loop], batch_size=64)
    assert run["status"] == "ok", run["reason"]
    steps = trained(tmp_path)
    assert len(steps) == run["updates"] == TOTAL
    assert run["samples"] == sum(steps[WARMUP_STEPS:])
    assert run["samples_per_step"] == pytest.approx(run["samples_per_second"] * run["step_seconds"])
    assert (run["global_batch"], run["samples_per_epoch"]) == (steps[0], SAMPLES)
    assert run["samples_source"] == "observed"
    assert f"took {steps[0]} samples, not the study's global batch of 64" in run["samples_note"]
    assert ("validation" in run["samples_note"]) == ("validation" in loop)
    assert run["verified"] is None and "not of equal work" in run["verified_reason"]
    assert (run["lr"], run["optimizer"], run["precision"]) == (None, None, None)


def test_the_clock_covers_the_timed_steps_and_no_others(tmp_path):
    body = """
        model = join()
        optimizer = sgd(model)
        for (x,) in epochs(loader(10)):
            time.sleep(0.02)
            model(x).sum().backward()
            note(time.perf_counter_ns())
            optimizer.step()
            note(time.perf_counter_ns())
    """
    run = run_script(tmp_path, body, workers=1)
    moments = trained(tmp_path)
    before_step, after_step = moments[::2], moments[1::2]
    # The window begins within the last warm-up step's call of the optimiser.
    least = (before_step[-1] - after_step[WARMUP_STEPS - 1]) / 1e9
    assert run["timed_seconds"] >= least
    ended = (run["ended_at"] - (tmp_path / "code" / "trained0").stat().st_mtime) + 0.01
    assert run["timed_seconds"] <= (before_step[-1] - before_step[WARMUP_STEPS - 1]) / 1e9 + ended


def test_ranks_that_read_the_same_batches_count_once(tmp_path):
    run = run_script(tmp_path, "train(join(), epochs(DataLoader(DATA, 10, drop_last=True)))")
    assert (run["samples_per_step"], run["samples_per_epoch"]) == (10, SAMPLES)
    assert "the same batches" in run["samples_note"]


def test_ranks_that_each_hold_a_part_of_the_data(tmp_path):
    body = "train(join(), epochs(DataLoader(TensorDataset(DATA[RANK:100:2][0]), 10)))"
    run = run_script(tmp_path, body, batch_size=10, scaling="weak")
    assert (run["samples_per_step"], run["samples_per_epoch"]) == (20, 100)
    assert run["samples_note"].startswith("the ranks go through 100 samples in an epoch")


def test_a_stream_without_a_length(tmp_path):
    body = """
        class Stream(IterableDataset):
            def __iter__(self):
                return ((x,) for x in DATA[RANK:90:2][0])
        train(join(), epochs(DataLoader(Stream(), 10)))
    """
    run = run_script(tmp_path, body)
    assert run["samples"] == sum(trained(tmp_path)[WARMUP_STEPS:])
    assert run["samples_per_epoch"] is None


def test_without_a_loader_the_batch_is_assumed_or_unknown(tmp_path):
    body = "train(join(), itertools.repeat(DATA[:5]))"
    run = run_script(tmp_path, body, batch_size=10)
    assert (run["samples_source"], run["samples"]) == ("assumed", 10 * STEPS)
    assert "is assumed" in run["samples_note"] and run["samples_per_epoch"] is None
    run = run_script(tmp_path, body)
    assert run["status"] == "ok" and run["step_seconds"] > 0
    assert (run["samples_per_second"], run["global_batch"], run["batch_size"]) == (None,) * 3
    assert "set batch_size" in run["samples_note"]


def test_it_runs_as_under_torchrun_and_is_stopped_whatever_it_catches(tmp_path):
    body = DESCRIBE + textwrap.indent(
        textwrap.dedent("""
        class Own(TensorDataset):
            "A spawned worker has to find this class in the main module."
        if __name__ == "__main__":
            describe()
            helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(f"helper{RANK}", "w").write(str(helper.pid))
            model = join()
            start = "spawn" if RANK else "fork"
            batches = loader(4, Own(*DATA.tensors), num_workers=1, multiprocessing_context=start)
            while True:
                try:
                    train(model, batches)
                except BaseException:
                    pass
        """),
        "    ",
    )
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "beside.py").touch()
    text = ['{"a": {"b": 1}}', "$HOME; `id` 'x, y'", "", " {other} "]
    filled = "{workers}x{batch_size},{batch_size_per_worker}/{nodes}/{workers_per_node}"
    run = run_script(tmp_path, body, filled, *text, batch_size=8, steps=4, fork=False)
    assert run["status"] == "ok", run["reason"]
    code = tmp_path / "code"
    for rank in range(2):
        seen = seen_by(tmp_path, rank)
        assert seen["argv"] == [str(code / "train.py"), "2x8,4/1/2", *text]
        assert seen["cwd"] == str(code)
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR"
        expected = [str(rank), str(rank), "2", "2", "0", "127.0.0.1"]
        assert [seen["variables"][name] for name in names.split()] == expected
        helper = int((code / f"helper{rank}").read_text())
        assert not psutil.pid_exists(helper) or psutil.Process(helper).status() == "zombie"
    assert processes_in(code) == []
    logs = "".join(file.read_text() for file in tmp_path.glob("out/runs/*/logs/*/rank*.log"))
    assert "hello from 0" in logs and "hello from 1" in logs


FAULTS = {
    "never steps": ("join()", "without an optimiser step, with exit status 0"),
    "ends early": (
        "train(join(), loader(10))",
        f"after 6 of {TOTAL} steps, with exit status 0; let it train for longer",
    ),
    "exits with a message": (
        "train(join(), loader(10)); sys.exit('no more data')",
        f"after 6 of {TOTAL} steps, with exit status 1; its last line was: no more data",
    ),
    "exits at once": (
        "train(join(), loader(10)); dist.barrier(); os._exit(3)",
        f"after 6 of {TOTAL} steps: rank . exited with status 3",
    ),
    "raises": (
        "train(join(), loader(10)); dist.barrier(); raise KeyError('lr')",
        f"after 6 of {TOTAL} steps: KeyError: 'lr'",
    ),
    "argparse": (
        "import argparse; argparse.ArgumentParser().parse_args()",
        "exit status 2; its last line was: train.py: error: unrecognized arguments: --flag",
    ),
    "never joins": ("train(nn.Linear(6, 4), epochs(loader(10)))", "never joins a process group"),
    "joins a group of one": (
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "train(DDP(nn.Linear(6, 4)), epochs(loader(10)))",
        "has the size 1, not 2",
    ),
    "goes around DDP": ("train(join().module, epochs(loader(10)))", "each rank trains alone"),
    "shares only its loss": (
        """
        model = join().module
        optimizer = sgd(model)
        def step():
            dist.all_reduce(torch.ones(1))
            dist.barrier()
            dist.all_gather_object([None, None], "a message for the log")
            optimizer.step()
        train(model, epochs(loader(10)), step)
        """,
        "communicates no gradients or weights",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_script_gets_a_reason_and_no_figures(tmp_path, fault):
    body, reason = FAULTS[fault]
    run = run_script(tmp_path, body, "--flag", batch_size=20)
    assert (run["status"], run["step_seconds"]) == ("failed", None)
    assert re.match(f"train.py .*{reason}", run["reason"]), run["reason"]


def test_a_script_that_runs_on_without_a_step(tmp_path):
    body = "for _ in epochs(loader(10)): time.sleep(0.01)"
    run = run_script(tmp_path, body, workers=1, stall_timeout=8)
    assert run["status"] == "timeout"
    assert run["reason"].startswith("train.py made no optimiser step: no progress for 8 s")
    assert processes_in(tmp_path / "code") == []
