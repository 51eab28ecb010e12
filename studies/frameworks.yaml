# The data-parallel frameworks of CSC's ml-benchmarks, on GPUs: --set site=...
implementations: [pytorch, ddp, allreduce, horovod, lightning, fsdp, deepspeed]
models: resnet50
datasets: imagenet
synthetic: true
workers: [1, 4, 8]
scaling: weak
batch_size: 32
precision: [fp32, bf16]
zero_stage: [1, 3]
lr: 0.001
warmup_steps: 10
