"""What each rank does for a `ScriptTask`: it runs a user's training script, and times it.

The script runs in the rank's own process, and owns the loop. `_Timing` is called back after each
of its steps. After the last one it writes the result and ends the process, so the script never
gets control again.

    set-up, warm-up steps | timed steps | stop
"""

import os
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch

from ddlbench.core import records, script
from ddlbench.core.errors import InputError
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import ScriptTask
from ddlbench.worker import (
    diagnosis,
    heartbeat,
    ranklogs,
    script_figures,
    script_process,
    script_progress,
    script_samples,
    script_traffic,
    usage,
)
from ddlbench.worker.clock import Clock, StepTimes
from ddlbench.worker.script_loaders import LoaderWatch
from ddlbench.worker.script_samples import RankSamples
from ddlbench.worker.script_steps import StepCounter
from ddlbench.worker.session import Session, resume_garbage_collection

_LONGEST_LAST_WORDS = 300


def run(session: Session[ScriptTask]) -> NoReturn:
    task = session.task
    world = session.join()
    _check_unchanged(task)
    store = script_process.imitate_torchrun(task, world)
    timing = _Timing(session)
    resume_garbage_collection()
    timing.start()
    process = os.getpid()
    try:
        exit_status = script_process.run_as_main(task.file, script.arguments(task.config))
    finally:
        script_process.flush_output()
        script_process.end_descendants()
    if os.getpid() != process:
        os._exit(exit_status)  # The script has forked, and this is the end of its child.
    del store
    raise InputError(_why_it_ended(session, timing.counter.steps, exit_status))


def _check_unchanged(task: ScriptTask) -> None:
    """A result must come from the very code that its id was made from."""
    for path, planned_digest in task.script.files.items():
        if not Path(path).is_file() or records.file_digest(Path(path)) != planned_digest:
            raise InputError(f"{path} changed or vanished after planning; run the study again")


def _why_it_ended(session: Session[ScriptTask], steps: int, exit_status: int) -> str:
    config = session.task.config
    total = script.total_steps(config)
    when = f"after {steps} of {total} steps" if steps else "without an optimiser step"
    where = f" on rank {session.rank}" if session.rank and not exit_status else ""
    reason = f"{config.model} ended{where} {when}, with exit status {exit_status}"
    if exit_status:
        # This is where argparse and `sys.exit` leave their messages.
        lines = ranklogs.output_of(session.logs, session.rank).strip().splitlines()
        return (
            f"{reason}; its last line was: {lines[-1][:_LONGEST_LAST_WORDS]}" if lines else reason
        )
    if steps == 0:
        return f"{reason}; {script_progress.HOW_STEPS_ARE_COUNTED}"
    return (
        f"{reason}; let it train for longer, or lower steps ({config.steps}) and warmup_steps "
        f"({config.warmup_steps})"
    )


class _Timing:
    def __init__(self, session: Session[ScriptTask]) -> None:
        self.session = session
        self.config = session.task.config
        self.world = session.world
        self.total_steps = script.total_steps(self.config)
        self.clock = Clock(self.world)
        self.step_times = StepTimes(self.world, self.total_steps)
        self.counter = StepCounter(self._on_step)
        self.loaders = LoaderWatch(lambda: self.counter.steps, self.total_steps)
        self.traffic = script_traffic.Traffic()
        self.progress = script_progress.Writer(session.logs) if self.world.rank == 0 else None
        #: The end of the first step, as a Unix time.
        self.began_at = 0.0

    def start(self) -> None:
        self.counter.install()
        self.loaders.install()
        if self.world.size > 1:
            self.traffic.install()
        self.clock.start()

    def _on_step(self, steps: int) -> None:
        """An error must not be raised into the script, which might catch it and go on."""
        try:
            self._note(steps)
        except Exception as error:
            traceback.print_exc()
            diagnosis.report_error(error, self.world.rank, self.session.logs)
            script_process.end(1)

    def _note(self, steps: int) -> None:
        """Within the timed window, this waits neither for a device nor for another rank."""
        is_last = steps == self.total_steps
        self.step_times.note(steps, is_last)
        heartbeat.beat()
        if self.progress:
            self.progress.write(steps)
        if steps == 1:
            self.began_at = time.time()
        if steps == self.config.warmup_steps:
            self._end_warmup(steps)
        if is_last:
            self.clock.stop()
            self._finish()

    def _end_warmup(self, steps: int) -> None:
        world, name = self.world, self.config.model
        if world.size > 1:
            if why := script_traffic.why_alone(world.size):
                raise InputError(f"{name} {why}")
            self.traffic.restart()
        if world.device.type == "cuda":
            if not torch.cuda.max_memory_allocated(world.device):
                raise InputError(
                    f"{name} has put nothing on {world.device}, the GPU of rank {world.rank}; "
                    "let it choose its device by LOCAL_RANK, or set device: cpu"
                )
            torch.cuda.reset_peak_memory_stats(world.device)
        self.clock.end_warmup()
        self.step_times.resume(steps)

    def _finish(self) -> NoReturn:
        world, session = self.world, self.session
        has_shared_work = self.traffic.has_shared_work(self.counter.largest_parameter)
        if world.size > 1 and not all(world.gather(has_shared_work)):
            raise InputError(
                f"{self.config.model} ignores the other ranks: it joins a process group, but "
                "communicates no gradients or weights in the timed steps, so each rank trains "
                "alone; call the model through DistributedDataParallel"
            )
        figures = self._memory() | self._speed()
        step_times = self.step_times.slowest()
        if world.rank == 0:
            records.write(session.folder / "steps.json", {"steps": step_times})
        session.finish(figures)
        world.leave()
        script_process.end(0)

    def _speed(self) -> Outcome:
        config, gather = self.config, self.world.gather
        assert config.steps
        own = script_samples.of_rank(self.loaders.fetches, config.warmup_steps, self.total_steps)
        ranks = [RankSamples(*fields) if fields else None for fields in gather(own)]
        figures = script_figures.samples(config, ranks, gather(self.loaders.signature()))
        seconds = self.clock.timed_seconds
        if "samples" in figures:
            figures["samples_per_second"] = figures["samples"] / seconds
        return figures | Outcome(
            updates=self.total_steps,
            timed_seconds=seconds,
            step_seconds=seconds / config.steps,
            setup_seconds=self.began_at - self.session.start["started_at"],
            disturbed=self.clock.disturbance(),
        )

    def _memory(self) -> Outcome:
        device, gather = self.world.device, self.world.gather
        if device.type != "cuda":
            peak = max(gather(usage.peak_memory(device)))
            return Outcome(peak_memory_bytes=peak, memory_kind="resident")
        return Outcome(
            peak_memory_bytes=max(gather(torch.cuda.max_memory_allocated(device))),
            peak_reserved_bytes=max(gather(torch.cuda.max_memory_reserved(device))),
            memory_kind="allocated",
        )
