"""The training loop. TensorFlow does the forward and backward passes, all-reduce and update.

torch only builds the initial weights, reads the batches and scores the held-out outputs.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch

from ddlbench.core.behaviour import PADDING_LABEL
from ddlbench.core.options import REGRESSION
from ddlbench.implementations.base import OnUpdate, Setup, State, Trainer
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.implementations.tensorflow import cluster
from ddlbench.implementations.tensorflow.library import tf
from ddlbench.implementations.tensorflow.network import Network, Tensor
from ddlbench.implementations.tensorflow.optimizer import Optimizer
from ddlbench.implementations.tensorflow.program import BatchNorm, Dropout, Program
from ddlbench.implementations.tensorflow.translation import translate
from ddlbench.implementations.tensorflow.variables import Variables
from ddlbench.workloads.batches import Batch

_GPU = "GPU:0"


class TensorFlow(Trainer):
    takes_batches_on_host = True

    def __init__(self, setup: Setup) -> None:
        config, world = setup.config, setup.world
        self.setup = setup
        self.module = setup.model
        self.share = setup.mesh.share(world.rank, config.passes)
        self.sizes = [len(part) for part in self.share.samples(config.global_batch)]
        self.is_on_gpu = world.device.type == "cuda"
        self.is_regression = setup.data.objective == REGRESSION
        #: Only a dataset factory can have labels that the loss ignores.
        self.may_ignore_labels = setup.data.code is not None and not self.is_regression
        self.dtype = tf.float64 if setup.dtype == torch.float64 else tf.float32
        self.updates = 0

        self.translation = translate(self.module, setup.workload)
        self.strategy = cluster.strategy_for(config, world)
        steps = [*self.translation.training.steps, *self.translation.evaluation.steps]
        self.drops = setup.has_dropout and any(isinstance(it.operation, Dropout) for it in steps)
        self._no_seed = tf.constant(0, tf.int64)
        self.variables = Variables(self.strategy, self.module, self.translation)
        computes_in = tf.bfloat16 if config.precision == "bf16" else self.dtype
        self.network = Network(self.variables.by_name, computes_in, self.is_on_gpu, config.compile)
        self.trained = self._weights_with_gradients()
        weights = [self.variables.by_name[name] for name in self.trained]
        self.optimizer = Optimizer(self.strategy, weights, config, setup.epsilon)

        # They are traced here, once. A concrete function cannot be traced again.
        self._step = self._traced_step()
        inputs, _, _, seed = self._specs(samples=None)
        self._predict = _function(self._evaluate).get_concrete_function(inputs, seed)
        self._share_statistics = _function(lambda: self.strategy.run(self._take_first_statistics))
        if not config.compile:
            self._rehearse_step()

    # What the worker calls.

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        """A small model's step takes milliseconds, so as little as possible is done in Python."""
        captured = self._step.captured_inputs
        lr = lr_tensor = None
        for batch in batches:
            if batch.lr != lr:
                lr, lr_tensor = batch.lr, tf.constant(batch.lr, self.dtype)
            arguments = [self._inputs(batch), self._labels(batch), lr_tensor, self._seed()]
            # The public call would check these against the signature, for 3% of LeNet's step.
            loss = self._step._call_flat(arguments, captured)
            self.updates += 1
            if self.is_on_gpu:
                self._note_gpu_memory(batch)
            if not on_update(torch.from_numpy(np.array(loss))):
                return

    def predict(self, batch: Batch) -> torch.Tensor | None:
        if self.setup.workload.count(batch.inputs) == 0:
            return None
        output = self._predict(self._inputs(batch), self._seed())
        if self.is_on_gpu:
            tf.config.experimental.reset_memory_stats(_GPU)  # Only training's peak is wanted.
        return torch.from_numpy(output.numpy())

    def share_buffers(self) -> None:
        if self.share.replicas > 1 and self.variables.statistics:
            self._share_statistics()

    def states(self) -> dict[int, State]:
        """A tied weight has several names. What no operation uses stays as it was built."""
        built = dict([*self.module.named_parameters(), *self.module.named_buffers()])
        current = {
            id(built[name]): self.variables.in_torch_layout(name, variable)
            for name, variable in self.variables.by_name.items()
        }
        operations = [step.operation for step in self.translation.training.steps]
        norms = [it for it in operations if isinstance(it, BatchNorm) and it.uses_batch]
        for name, calls in Counter(norm.counter for norm in norms).items():
            if name:
                current[id(built[name])] = built[name] + calls * len(self.sizes) * self.updates
        state = self.module.state_dict()
        originals = self.module.state_dict(keep_vars=True)
        return {0: {name: current.get(id(originals[name]), it) for name, it in state.items()}}

    def snapshot(self) -> Snapshot:
        values = {name: torch.as_tensor(it.numpy()) for name, it in self._all_variables().items()}
        return values | {"updates": self.updates}

    def restore(self, saved: Snapshot) -> None:
        for name, variable in self._all_variables().items():
            variable.assign(saved[name].numpy())
        self.updates = saved["updates"]

    # One update, as TensorFlow's graph.

    def _traced_step(self) -> Any:
        """XLA cannot compile an all-reduce on the CPU, so it gets what comes before and after."""
        compiles, is_alone = self.setup.config.compile, self.share.replicas == 1
        gradients_of = _function(self._gradients, jit_compile=compiles)
        apply = _function(self.optimizer.apply, jit_compile=compiles)

        def on_replica(x: Tensor, labels: Tensor, lr: Tensor, seed: Tensor) -> Tensor:
            divisor = self._divisor(labels)
            total: list[Tensor] = []
            parts = zip(tf.split(x, self.sizes), tf.split(labels, self.sizes), strict=True)
            for number, (inputs, its_labels) in enumerate(parts):
                # A pass waits for the one before, or they would all hold their activations at once.
                with tf.control_dependencies(total):
                    part = gradients_of(inputs, its_labels, divisor, seed + number)
                total = [a + b for a, b in zip(total, part, strict=True)] if total else part
            loss, *gradients = total
            apply(self._sum_over_replicas(gradients), lr)
            return loss

        update = _function(on_replica, jit_compile=True) if compiles and is_alone else on_replica
        step = _function(lambda *arguments: self.strategy.run(update, arguments))
        return step.get_concrete_function(*self._specs(sum(self.sizes)))

    def _gradients(self, x: Tensor, labels: Tensor, divisor: Tensor, seed: Tensor) -> list[Tensor]:
        """These samples' part of the batch's loss, and then its gradient for each weight."""
        weights = [self.variables.by_name[name] for name in self.trained]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            output = self._forward(self.translation.training, x, seed)
            loss = self._summed_loss(output, labels) / divisor
        return [loss, *tape.gradient(loss, weights)]

    def _forward(self, program: Program, x: Tensor, seed: Tensor) -> Tensor:
        return self.network.run(program, x, seed if self.drops else None)

    def _evaluate(self, x: Tensor, seed: Tensor) -> Tensor:
        return self._forward(self.translation.evaluation, x, seed)

    def _summed_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        if self.is_regression:
            return tf.reduce_sum(tf.square(output - labels)) / output.shape[1]
        cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
        if not self.may_ignore_labels:
            return tf.reduce_sum(cross_entropy(labels, output))
        is_counted = labels != PADDING_LABEL
        losses = cross_entropy(tf.where(is_counted, labels, 0), output)
        return tf.reduce_sum(tf.where(is_counted, losses, 0))

    def _divisor(self, labels: Tensor) -> Tensor:
        """The number of samples in the global batch that count."""
        is_weighted = self.setup.workload.model.scoring.is_weighted
        if not (self.may_ignore_labels and (is_weighted or self.share.replicas == 1)):
            return tf.constant(self.setup.config.global_batch, self.dtype)
        counted = tf.reduce_sum(tf.cast(labels != PADDING_LABEL, self.dtype))
        return tf.maximum(self._sum_over_replicas([counted])[0], 1)

    def _sum_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.share.replicas == 1:
            return tensors
        return tf.distribute.get_replica_context().all_reduce("SUM", tensors)

    def _take_first_statistics(self) -> None:
        variables = [self.variables.by_name[name] for name in self.variables.statistics]
        contribution = tf.identity if self.setup.world.rank == 0 else tf.zeros_like
        first = self._sum_over_replicas([contribution(variable) for variable in variables])
        for variable, value in zip(variables, first, strict=True):
            variable.assign(value)

    # Setting up.

    def _weights_with_gradients(self) -> list[str]:
        """As in torch, a weight that the output does not depend on is not even decayed."""
        program = self.translation.training
        needed, used = {program.output}, set()
        for result, step in reversed(list(enumerate(program.steps, start=1))):
            if result in needed:
                needed.update(step.inputs)
                used |= {getattr(step.operation, role, None) for role in ("weight", "bias")}
        return [name for name in self.variables.trained if name in used]

    def _specs(self, samples: int | None) -> list[Any]:
        """Those of the inputs, the labels, the learning rate and the seed."""
        shape = self.setup.data.input_shape
        if self.translation.takes_nhwc:
            shape = [*shape[1:], shape[0]]
        label_shape = self.translation.training.output_shape if self.is_regression else ()
        return [
            tf.TensorSpec([samples, *shape], self.dtype),
            tf.TensorSpec([samples, *label_shape], self._label_type),
            tf.TensorSpec([], self.dtype),
            tf.TensorSpec([], tf.int64),
        ]

    def _rehearse_step(self) -> None:
        """TensorFlow optimises its graph and connects its ranks in the first call.

        That is set-up, so a step is taken here and undone. XLA's compilation is left to the
        warm-up, as that of torch.compile is.
        """
        self._step(*(tf.zeros(spec.shape, spec.dtype) for spec in self._specs(sum(self.sizes))))
        self.variables.reset()
        for variable in self.optimizer.state:
            variable.assign(np.zeros(variable.shape, variable.dtype.name))

    # Between torch and TensorFlow.

    @property
    def _label_type(self) -> Any:
        return self.dtype if self.is_regression else tf.int64

    def _inputs(self, batch: Batch) -> Tensor:
        x = cast(torch.Tensor, batch.inputs).numpy()
        return tf.constant(x.transpose(0, 2, 3, 1) if self.translation.takes_nhwc else x)

    def _labels(self, batch: Batch) -> Tensor:
        labels = cast(torch.Tensor, batch.labels).numpy()
        shape = (len(labels), -1) if self.is_regression else (-1,)
        return tf.constant(labels.reshape(shape), self._label_type)

    def _seed(self) -> Tensor:
        """It comes from torch's generator, which the worker seeds for each rank, and saves."""
        return tf.constant(int(torch.randint(2**62, ())), tf.int64) if self.drops else self._no_seed

    def _all_variables(self) -> dict[str, Any]:
        weights = {f"model/{name}": it for name, it in self.variables.by_name.items()}
        return weights | {f"optimizer/{n}": it for n, it in enumerate(self.optimizer.state)}

    def _note_gpu_memory(self, batch: Batch) -> None:
        """torch's allocator, which the worker asks, knows nothing of TensorFlow's."""
        if self.updates == self.setup.config.warmup_steps:
            tf.config.experimental.reset_memory_stats(_GPU)
        if batch.until_drain == 1:
            peaks, device = self.setup.meter.peak_bytes, self.setup.world.device
            peaks[device] = max(peaks[device], tf.config.experimental.get_memory_info(_GPU)["peak"])


def _function(function: Any, jit_compile: bool = False) -> Any:
    """None of this code branches on a tensor, so AutoGraph would only slow the tracing."""
    return tf.function(function, autograph=False, jit_compile=jit_compile or None)
