"""The cost models of the pipeline schedules."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ddlbench.advisor.costs import GRADIENT_TRAFFIC, READING, CostModel, StepTime
from ddlbench.advisor.profile import Transfer, spans_nodes
from ddlbench.core.errors import Unsupported

UNEVEN_STAGES = "uneven stages"
BUBBLE = "filling and draining"
WAITING = "waiting on other stages"
ACTIVATION_TRAFFIC = "activation traffic"


@dataclass(frozen=True, kw_only=True)
class StageTimes:
    """The seconds that a schedule is built from. All but `wire` have one entry per stage."""

    #: The two passes of one micro-batch.
    forward: np.ndarray
    backward: np.ndarray
    #: Everything that a stage does once per batch.
    update: np.ndarray
    #: For each cut, the time for one micro-batch to cross it in one direction.
    wire: np.ndarray

    def busiest(self, microbatches: int) -> float:
        """The work of the busiest stage on one batch. No schedule can be faster than this."""
        return (microbatches * (self.forward + self.backward) + self.update).max()


class PipelineCosts(CostModel):
    """What all pipelines share. A subclass defines `schedule_seconds`."""

    #: A stage's replicas flatten their gradients for one all-reduce, and then copy them back.
    gradient_copies = 2

    def schedule_seconds(self, times: StageTimes) -> float:
        """The time from one batch to the next."""
        raise NotImplementedError

    def add_waiting(self, step: StepTime, reading_seconds: float) -> None:
        """The schedule is worked out several times, each time with one more cause in it."""
        times = self._compute_times()
        step.grow_to(UNEVEN_STAGES, times.busiest(self.config.passes))
        idling = BUBBLE if self.description.rule.drains else WAITING
        step.grow_to(idling, self.schedule_seconds(times))

        averaging = [self._averaging_seconds(stage) for stage in range(self.mesh.stages)]
        times = replace(times, update=times.update + averaging)
        step.grow_to(GRADIENT_TRAFFIC, self.schedule_seconds(times) + self._tying_seconds())

        times = self._with_activation_traffic(times)
        step.grow_to(ACTIVATION_TRAFFIC, self.schedule_seconds(times) + self._tying_seconds())

        # Only the first stage reads the inputs.
        update = times.update.copy()
        update[0] += reading_seconds
        times = replace(times, update=update)
        step.grow_to(READING, self.schedule_seconds(times) + self._tying_seconds())

        for cause, seconds in self.overheads().items():
            step.add(cause, seconds)

    def _compute_times(self) -> StageTimes:
        updates = []
        for stage, layers in enumerate(self.stages):
            seconds = layers.update_seconds.sum()
            if self._stashed_versions(stage):
                seconds += self.profile.copy_seconds(layers.trained_bytes.sum())
            updates.append(seconds)
        return StageTimes(
            forward=np.array([layers.forward_seconds.sum() for layers in self.stages]),
            backward=np.array([layers.backward_seconds.sum() for layers in self.stages]),
            update=np.array(updates),
            wire=np.zeros(self.mesh.stages - 1),
        )

    def _stashed_versions(self, stage: int) -> int:
        """How many earlier versions of its weights a stage keeps."""
        return self.description.rule.delay(self.mesh.stages - stage)

    def _averaging_seconds(self, stage: int) -> float:
        """The time for a stage's replicas to average their gradients."""
        if self.mesh.replicas[stage] == 1:
            return 0
        size = self.stages[stage].trained_bytes.sum()
        sending = self.transfer("all_reduce", size, self.mesh.ranks(stage))
        return sending.seconds + self.profile.copy_seconds(self.gradient_copies * size)

    def _tying_seconds(self) -> float:
        """The time for the first stage and the later ones to add up their tied gradients."""
        weights = self.profile.measured.weights
        later = slice(len(self.stages[0]), None)
        size = sum(map(min, weights.tied_bytes[later], weights.trained_bytes[later]))
        if not size:
            return 0
        if not self.description.rule.can_part_tied_weights:
            raise Unsupported("its stages cannot share the model's tied weights")
        return self.transfer("all_reduce", size).seconds

    def _with_activation_traffic(self, times: StageTimes) -> StageTimes:
        """A stage loses CPU time to the cuts on both its sides, half of it in each pass."""
        exchanges = [self._exchange_after(stage) for stage in range(self.mesh.stages - 1)]
        cpu_by_cut = [exchange.cpu_seconds for exchange in exchanges]
        cpu_by_stage = np.array([0, *cpu_by_cut]) + np.array([*cpu_by_cut, 0])
        return replace(
            times,
            forward=times.forward + cpu_by_stage / 2,
            backward=times.backward + cpu_by_stage / 2,
            wire=np.array([exchange.seconds for exchange in exchanges]),
        )

    def _exchange_after(self, stage: int) -> Transfer:
        """One micro-batch's activations go to the next stage, and their gradients come back."""
        senders, receivers = self.mesh.ranks(stage), self.mesh.ranks(stage + 1)
        both_stages = range(senders.start, receivers.stop)
        parallel_links = min(len(senders), len(receivers))
        if spans_nodes(both_stages, self.config):
            # The workers of a node share its link.
            parallel_links = math.ceil(parallel_links / self.config.workers_per_node)
        size = self.stages[stage].output_bytes[-1] * len(senders)
        return self.transfer("exchange", size / parallel_links, both_stages)

    def stage_bytes(self, stage: int) -> float:
        config, layers = self.config, self.stages[stage]
        copies = self._stashed_versions(stage) + config.optimiser_copies
        if self.mesh.replicas[stage] > 1:
            copies += 1  # This is the flat buffer of the replicas' all-reduce.
        held = layers.parameter_bytes.sum() + layers.trained_bytes.sum() * copies

        # Other micro-batches wait for their backward passes while one is having its own.
        in_flight = self.description.rule.in_flight(self.mesh.stages - stage, config.passes)
        bytes_per_microbatch = layers.output_bytes[-1]
        if not config.recomputes:
            bytes_per_microbatch += layers.activation_bytes.sum()
        held += (in_flight - 1) * bytes_per_microbatch
        return held + self.buffer_bytes() + self.backward_bytes(layers)


class GPipeCosts(PipelineCosts):
    """All the forward passes of a batch, and then all its backward passes."""

    def schedule_seconds(self, times: StageTimes) -> float:
        microbatches = self.config.passes

        def one_direction(passes: np.ndarray) -> float:
            """The first micro-batch crosses every stage. The rest follow at the slowest pace."""
            slowest = max([*passes, *times.wire])
            return passes.sum() + times.wire.sum() + (microbatches - 1) * slowest

        # The first stage is the last to finish, so the others' updates are hidden.
        seconds = one_direction(times.forward) + one_direction(times.backward) + times.update[0]
        return max(seconds, times.busiest(microbatches))


class FlushCosts(PipelineCosts):
    """1F1B, with the pipeline drained after each batch."""

    def schedule_seconds(self, times: StageTimes) -> float:
        microbatches = self.config.passes
        work = times.forward + times.backward
        first_round_trip = work.sum() + 2 * times.wire.sum()
        pace = _one_f_one_b_pace(work, times.wire)
        seconds = first_round_trip + (microbatches - 1) * pace + times.update[0]
        return max(seconds, times.busiest(microbatches))


class PipeDreamCosts(PipelineCosts):
    """1F1B that never drains. The description's rule says how many versions a stage keeps."""

    def schedule_seconds(self, times: StageTimes) -> float:
        microbatches = self.config.passes
        work = times.forward + times.backward + times.update / microbatches
        return microbatches * _one_f_one_b_pace(work, times.wire)


def _one_f_one_b_pace(work: np.ndarray, wire: np.ndarray) -> float:
    """The seconds per micro-batch of 1F1B, once the pipeline is full.

    Any k consecutive stages have only k micro-batches among them. Each of those makes a round trip
    through the passes of these stages and the cuts between them.
    """
    work_before = np.cumsum([0, *work])
    wire_before = 2 * np.cumsum([0, *wire])
    first, last = np.triu_indices(len(work))
    round_trips = (
        work_before[last + 1] - work_before[first] + wire_before[last] - wire_before[first]
    )
    return max([*wire, (round_trips / (last - first + 1)).max()])
