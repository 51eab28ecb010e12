"""Starting TensorFlow in a rank: its device, its threads, and its strategy."""

import os
import signal
import socket
from importlib import import_module
from typing import Any

from ddlbench.core.config import Config
from ddlbench.core.errors import Unavailable
from ddlbench.implementations import gpu_tuning
from ddlbench.implementations.tensorflow import binding
from ddlbench.implementations.tensorflow.library import tf
from ddlbench.implementations.world import PATIENCE, World

_JOB = "worker"
#: A process can have only one strategy, so verification uses that of the run.
_strategy: Any = None


def strategy_for(config: Config, world: World) -> Any:
    """All ranks must call this together, before any other use of TensorFlow."""
    global _strategy
    if _strategy is None:
        _take_device(world)
        # As in torch, one operation runs at a time, on all of the worker's cores.
        tf.config.threading.set_intra_op_parallelism_threads(config.threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        _strategy = _join(world) if world.size > 1 else _strategy_of(world, addresses=[])
    world.expect("tensorflow", world.rank, _strategy.num_replicas_in_sync)
    if world.device.type == "cuda":
        # The study's choice has been made in torch, and is recorded from there.
        allows_tf32 = gpu_tuning.tf32_in_effect(world.device) is not False
        tf.config.experimental.enable_tensor_float_32_execution(allows_tf32)
    return _strategy


def _take_device(world: World) -> None:
    if world.device.type != "cuda":
        tf.config.set_visible_devices([], "GPU")
        return
    gpus, index = tf.config.list_physical_devices("GPU"), world.device.index
    if index >= len(gpus):
        raise Unavailable(
            f"tensorflow sees {len(gpus)} GPUs on {socket.gethostname()}, and this run needs "
            f"{index + 1}; install a build of it for GPUs, such as tensorflow[and-cuda]"
        )
    tf.config.set_visible_devices(gpus[index], "GPU")
    tf.config.experimental.set_memory_growth(gpus[index], True)


def _join(world: World) -> Any:
    # This socket never listens. It only keeps other jobs off the port until the server has it.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((world.address, 0))
        port = reservation.getsockname()[1]
        addresses = world.gather(f"{world.address}:{port}")
        # gRPC would otherwise send the ranks' messages to a site's `http_proxy`.
        os.environ["no_grpc_proxy"] = ",".join({it.partition(":")[0] for it in addresses})  # noqa: SIM112
        _be_patient(world)
        with binding.listening_only_on(world.address, port):
            strategy = _strategy_of(world, addresses)
    # TensorFlow takes this signal for a cloud's notice, and carries on.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return strategy


def _be_patient(world: World) -> None:
    """By default, TensorFlow ends all ranks if one is silent for seconds, as in a suspended job.

    It is the supervisor that notices a dead or stuck rank. TensorFlow has no public setting.
    """
    milliseconds = int(1000 * PATIENCE.total_seconds())
    messages = import_module("tensorflow.python.distribute.collective_all_reduce_strategy")
    job = messages.coordination_config_pb2.CoordinatedJob(name=_JOB, num_tasks=world.size)
    import_module("tensorflow.python.eager.context").context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{_JOB}/task:0",
        cluster_register_timeout_in_ms=milliseconds,
        heartbeat_timeout_in_ms=milliseconds,
        coordinated_jobs=[job],
    )


def _strategy_of(world: World, addresses: list[str]) -> Any:
    """Without addresses, it starts no server. It never reads a TF_CONFIG that the user has set."""
    has_gpu = world.device.type == "cuda"
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({_JOB: addresses} if addresses else {}),
        task_type=_JOB,
        task_id=world.rank,
        num_accelerators={"GPU": int(has_gpu)},
        rpc_layer="grpc",
    )
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if has_gpu else kinds.RING
    )
    return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
