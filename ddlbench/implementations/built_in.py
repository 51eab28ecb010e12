"""The descriptions of ddlbench's own implementations. This module loads no torch."""

from ddlbench.core import compression, script
from ddlbench.core import options as study_keys
from ddlbench.core.config import Config
from ddlbench.core.mesh import Mesh, chunk
from ddlbench.core.options import BY_BLOCKS, BY_TRACE
from ddlbench.core.schedules import Rule
from ddlbench.implementations import engine_keys, limits, mesh_keys
from ddlbench.implementations.description import Description

#: The implementation that speed-ups are measured against.
BASELINE = "pytorch"


def fsdp_mesh(config: Config) -> Mesh:
    shards = {"node": config.workers_per_node, "none": 1}
    return Mesh([config.workers], shards=shards.get(config.sharding or "all", config.workers))


def _offload_settled(config: Config) -> Config:
    return config.with_value(study_keys.OFFLOAD, config.value_of(study_keys.OFFLOAD) or None)


def _offload_refusal(config: Config) -> str | None:
    if config.value_of(study_keys.OFFLOAD) and not config.zero_stage:
        return "offload needs zero_stage 1 or more"
    return None


def _zero_mesh(config: Config) -> Mesh:
    return Mesh([config.workers], shards=config.workers if config.zero_stage else 1)


_ONE_DEVICE = ("accumulation", "checkpoint")
_DATA_PARALLEL = (*_ONE_DEVICE, "backend")
_PIPELINE = ("backend", "layout", "cuts", "cutter", "memory_limit")
_BOTH_CUTTERS = (BY_TRACE, BY_BLOCKS)
BUILT_IN = (
    Description(
        name=BASELINE,
        summary="one device; the baseline",
        trainer="ddlbench.implementations.pytorch:PyTorch",
        cost_model="ddlbench.advisor.costs:CostModel",
        options=_ONE_DEVICE,
        phases=("training", "inference"),
        one_worker=True,
        fp16=True,
    ),
    Description(
        name="ddp",
        summary="PyTorch's DistributedDataParallel",
        trainer="ddlbench.implementations.ddp:DDP",
        cost_model="ddlbench.advisor.data_parallel:DDPCosts",
        options=(*_DATA_PARALLEL, "compression", "powersgd_rank"),
        settled=compression.settled,
        keys_refusal=compression.ddp_refusal,
        fp16=True,
        gloo_on_gpus=True,
        model_refusal=limits.of_ddp,
    ),
    Description(
        name="horovod",
        summary="Horovod's DistributedOptimizer",
        trainer="ddlbench.implementations.horovod:Horovod",
        cost_model="ddlbench.advisor.data_parallel:HorovodCosts",
        package="horovod",
        options=(*_DATA_PARALLEL, "compression"),
        settled=compression.settled,
        keys_refusal=compression.horovod_refusal,
        phases=("training", "collectives"),
        fp16=True,
        model_refusal=limits.of_horovod,
    ),
    Description(
        name="gpipe",
        summary="torchgpipe: one process drives every stage",
        trainer="ddlbench.implementations.gpipe:GPipe",
        cost_model="ddlbench.advisor.pipelines:GPipeCosts",
        package="torchgpipe",
        options=("cuts", "memory_limit", "microbatches", "checkpoint", "deferred_batch_norm"),
        rule=Rule.GPIPE,
        one_process=True,
        pieces=chunk,
        compiles=False,
    ),
    Description(
        name="pipedream",
        summary="asynchronous 1F1B with weight stashing",
        trainer="ddlbench.implementations.pipedream:PipeDream",
        cost_model="ddlbench.advisor.pipelines:PipeDreamCosts",
        options=_PIPELINE,
        rule=Rule.STASH,
        cutters=_BOTH_CUTTERS,
        compiles=False,
        model_refusal=limits.of_pipedream,
    ),
    Description(
        name="pipedream-2bw",
        summary="asynchronous 1F1B with two versions",
        trainer="ddlbench.implementations.pipedream:PipeDream",
        cost_model="ddlbench.advisor.pipelines:PipeDreamCosts",
        options=(*_PIPELINE, "microbatches"),
        rule=Rule.DOUBLE_BUFFERED,
        cutters=_BOTH_CUTTERS,
        compiles=False,
        model_refusal=limits.of_pipedream,
    ),
    Description(
        name="pipedream-flush",
        summary="torch's Schedule1F1B",
        trainer="ddlbench.implementations.pipelining:Pipelining",
        cost_model="ddlbench.advisor.pipelines:FlushCosts",
        options=(*_PIPELINE, "microbatches"),
        rule=Rule.FLUSH,
        cutters=_BOTH_CUTTERS,
        equal_replicas=True,
        equal_microbatches=True,
        compiles=False,
        model_refusal=limits.of_stages,
    ),
    Description(
        name="gpipe-dist",
        summary="torch's ScheduleGPipe",
        trainer="ddlbench.implementations.pipelining:Pipelining",
        cost_model="ddlbench.advisor.pipelines:GPipeCosts",
        options=(*_PIPELINE, "microbatches"),
        rule=Rule.GPIPE,
        cutters=_BOTH_CUTTERS,
        equal_replicas=True,
        equal_microbatches=True,
        compiles=False,
        model_refusal=limits.of_stages,
    ),
    Description(
        name="fsdp",
        summary="PyTorch's fully_shard, by block",
        trainer="ddlbench.implementations.fsdp:FSDP",
        cost_model="ddlbench.advisor.data_parallel:FSDPCosts",
        options=(*_DATA_PARALLEL, "sharding"),
        mesh=fsdp_mesh,
        even_nodes=True,
        channels_last=False,
        fused=("adamw",),
        model_refusal=limits.of_fsdp,
    ),
    Description(
        name="deepspeed",
        summary="DeepSpeed's ZeRO, stages 0 to 3",
        trainer="ddlbench.implementations.deepspeed:DeepSpeed",
        cost_model="ddlbench.advisor.data_parallel:ZeROCosts",
        package="deepspeed",
        options=(*_DATA_PARALLEL, "zero_stage", "offload"),
        settled=_offload_settled,
        keys_refusal=_offload_refusal,
        mesh=_zero_mesh,
        channels_last=False,
        fp64=False,
        compiles=False,
        model_refusal=limits.of_deepspeed,
    ),
    Description(
        name="lightning",
        summary="Lightning's Trainer, with DDP",
        trainer="ddlbench.implementations.lightning:Lightning",
        cost_model="ddlbench.advisor.data_parallel:DDPCosts",
        package="lightning",
        options=_DATA_PARALLEL,
        even_nodes=True,
        model_refusal=limits.of_ddp,
    ),
    Description(
        name="allreduce",
        summary="an all-reduce after the backward pass",
        trainer="ddlbench.implementations.allreduce:AllReduce",
        cost_model="ddlbench.advisor.data_parallel:AllReduceCosts",
        options=_DATA_PARALLEL,
        fp16=True,
        gloo_on_gpus=True,
        model_refusal=limits.of_allreduce,
    ),
    Description(
        name="mesh",
        summary="torch's pipelining, tensor parallelism and fully_shard together",
        trainer="ddlbench.implementations.mesh:trainer",
        cost_model="ddlbench.advisor.meshes:MeshCosts",
        options=(
            *_DATA_PARALLEL,
            "sharding",
            "tensor_parallel",
            "pipeline_parallel",
            "pipeline_schedule",
            "microbatches",
            "cuts",
        ),
        rule=Rule.FLUSH,
        cutters=(BY_BLOCKS,),
        mesh=mesh_keys.mesh_of,
        settled=mesh_keys.settled,
        keys_refusal=mesh_keys.refusal,
        is_in_all=False,  # Without keys of its own, it only repeats `fsdp`.
        equal_microbatches=True,
        even_nodes=True,
        compiles=False,
        channels_last=False,
        fused=("adamw",),
        model_refusal=limits.of_fsdp,
    ),
    Description(
        name="tensorflow",
        summary="TensorFlow's MultiWorkerMirroredStrategy",
        trainer="ddlbench.implementations.tensorflow.trainer:TensorFlow",
        package="tensorflow",
        options=("accumulation",),
        inspection_refusal="ddlbench.implementations.tensorflow.refusals:refusal",
        is_in_all=False,
        runs_on_torch=False,
        fused=(),
    ),
    Description(
        name="replicas",
        summary="independent copies of the model",
        trainer="ddlbench.implementations.pytorch:PyTorch",
        phases=("inference",),
        fp16=True,
    ),
    Description(
        name="onnxruntime",
        summary="ONNX Runtime, in fp32 and int8; its CUDA provider has never been run",
        trainer="ddlbench.implementations.onnx_runtime:OnnxRuntime",
        package="onnxruntime",
        other_packages=("onnxruntime-gpu", "onnx", "onnxscript"),
        to_install="onnxruntime onnx onnxscript",
        phases=("inference",),
        engine_precisions=("fp32", "int8"),
        keys_refusal=engine_keys.of_onnxruntime,
        compiles=False,
        channels_last=False,
    ),
    Description(
        name="tensorrt",
        summary="TensorRT through ONNX Runtime, in fp32, fp16 and int8; it has never been run",
        trainer="ddlbench.implementations.tensorrt:TensorRT",
        package="onnxruntime",
        other_packages=("onnxruntime-gpu", "onnx", "onnxscript", "tensorrt"),
        to_install="onnxruntime-gpu onnx onnxscript 'tensorrt<11'",
        phases=("inference",),
        engine_precisions=("fp32", "fp16", "int8"),
        needs_gpus=True,
        fp16=True,
        compiles=False,
        channels_last=False,
    ),
    Description(
        name="distributed",
        summary="torch.distributed itself",
        trainer="ddlbench.implementations.distributed:Distributed",
        options=("backend",),
        phases=("collectives",),
    ),
    Description(
        name=script.NAME,
        summary="your own training script, unmodified",
        trainer="ddlbench.worker.script:run",
        options=("script",),
        keys_refusal=script.refusal,
    ),
)
