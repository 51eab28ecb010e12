"""Is `tensorflow` as fast as the same network written directly in Keras layers?

python benchmarks/tensorflow_rate.py [--models lenet resnet20] [--workers 1 2] [--rounds 10]

Both live in the same processes, with the same threads and allocator, and take turns of a few steps.
ddlbench's turn is timed by its own clock. Keras gets a bare loop, with none of the overhead of
`fit`. The target is for that loop on the same batches. A second figure is for the loop on one batch
that is already a tensor. It also shows what reading costs, which every implementation pays.
"""

import argparse
import gc
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product, repeat
from pathlib import Path
from typing import Any

from direct import pixels, task_of
from speed import CPU, in_turn, show

from ddlbench.core import records
from ddlbench.core.tasks import TrainerTask, load_task
from ddlbench.implementations import meter, tuning
from ddlbench.implementations.base import trainer_class
from ddlbench.worker import placement, runs
from ddlbench.worker.training import Training

#: The dataset whose shape each model gets, and the steps of a turn.
MODELS = {"lenet": ("mnist", 100), "resnet20": ("cifar10", 3)}


def keras_step(task: TrainerTask, strategy: Any, parameters: int) -> Callable[..., Any]:
    """A step as in TensorFlow's guide to custom loops. One worker is spared the strategy."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import keras_models
    import tensorflow as tf

    config, (channels, *sides) = task.config, task.data.shape
    is_alone = config.workers == 1
    if config.precision == "bf16":
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    with (tf.distribute.get_strategy() if is_alone else strategy).scope():
        model = getattr(keras_models, config.model)([*sides, channels], task.data.classes)
        optimizer = keras.optimizers.SGD(
            config.lr, config.momentum, weight_decay=config.weight_decay
        )
        optimizer.build(model.trainable_variables)
    assert sum(math.prod(it.shape) for it in model.trainable_variables) == parameters

    @tf.function(jit_compile=config.compile)
    def gradients_of(x: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            logits = tf.cast(model(x, training=True), tf.float32)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_sum(losses) / config.global_batch
        return loss, tape.gradient(loss, model.trainable_variables)

    def on_replica(x: Any, labels: Any) -> Any:
        loss, gradients = gradients_of(x, labels)
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    if is_alone:
        step = tf.function(on_replica, jit_compile=config.compile)
    else:
        step = tf.function(lambda *batch: strategy.run(on_replica, batch))
    samples = config.global_batch // config.workers
    specs = tf.TensorSpec([samples, *sides, channels]), tf.TensorSpec([samples], tf.int64)
    return step.get_concrete_function(*specs)


def as_tensors(batch: Any) -> tuple[Any, Any]:
    import tensorflow as tf

    images = batch.inputs.numpy().transpose(0, 2, 3, 1)
    return tf.constant(images), tf.constant(batch.labels.numpy())


def be_a_rank(task_folder: Path, rounds: int, by_cpu_time: bool) -> None:
    task = load_task(task_folder)
    assert isinstance(task, TrainerTask)
    study, config = task_folder.parents[1], task.config
    tuning.tune_process(config)
    world = placement.join(task, task_folder)
    placement.take_cores(world, task)
    setup = runs.setup_of(task, world, study)
    trainer = trainer_class(config.implementation)(setup)
    step = keras_step(task, trainer.strategy, sum(it.numel() for it in setup.model.parameters()))
    gc.freeze()
    seeds = count()

    def our_rate() -> float:
        training = Training(trainer, study, seed=next(seeds))
        began = time.process_time()
        training.run()
        cpu_seconds = time.process_time() - began
        return 1 / (cpu_seconds if by_cpu_time else training.figures()["timed_seconds"])

    def keras_rate(repeats_one_batch: bool) -> float:
        steps = config.warmup_steps + (config.steps or 0)
        batches = setup.workload.batches(study, config.global_batch, trainer.share)
        batches.reads_in_groups = True
        stream = batches.stream(
            steps, CPU, None, setup.dtype, tuned=True, channels_last=setup.channels_last
        )
        tensors: Iterator[tuple[Any, Any]] = map(as_tensors, stream)
        if repeats_one_batch:
            tensors = repeat(next(tensors))
        world.barrier()
        cpu_began = time.process_time()
        for index in range(steps):
            if index == config.warmup_steps:
                began = meter.now(world.device)
            step(*next(tensors))
        seconds = max(world.gather(meter.now(world.device) - began))
        return 1 / (time.process_time() - cpu_began if by_cpu_time else seconds)

    in_turn(our_rate, partial(keras_rate, False), rounds=1)  # This round warms up.
    ratios = {
        "same batches": in_turn(our_rate, partial(keras_rate, False), rounds),
        "one batch": in_turn(our_rate, partial(keras_rate, True), rounds),
    }
    if world.rank == 0:
        records.write(task_folder / "ratios.json", {"ratios": ratios})
    world.leave()
    os._exit(0)


def ratios_of(task: TrainerTask, study: Path) -> dict[str, list[float]]:
    task.save(study)
    command = [sys.executable, *sys.argv, "--rank-of", str(study / task.path)]
    places = [{"DDLBENCH_RANK": str(rank)} for rank in range(task.processes)]
    ranks = [subprocess.Popen(command, env=os.environ | place) for place in places]
    if sum(rank.wait() != 0 for rank in ranks):
        raise RuntimeError(f"{task.id} failed")
    return (records.read(study / task.path / "ratios.json") or {})["ratios"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--cpu-time", action="store_true", help="a rough look on a busy machine")
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        be_a_rank(arguments.rank_of, arguments.rounds, arguments.cpu_time)
    with tempfile.TemporaryDirectory() as folder:
        for model, workers, compiles in product(arguments.models, arguments.workers, (False, True)):
            dataset, steps = MODELS[model]
            task = task_of(
                "tensorflow",
                model,
                pixels(Path(folder), like=dataset),
                workers,
                steps=steps,
                compile=compiles,
                threads=arguments.threads,
                precision=arguments.precision,
            )
            what = f"{model} x{workers} {'with' if compiles else 'without'} XLA, rate over Keras's"
            ratios = ratios_of(task, Path(folder))
            show(f"{what} on the same batches", ratios["same batches"], ">= 0.95")
            show(f"{what} on one batch", ratios["one batch"], "none")


if __name__ == "__main__":
    main()
