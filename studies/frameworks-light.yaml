# The data-parallel frameworks, in a few minutes on 2 cores.
implementations: [pytorch, ddp, allreduce, lightning, fsdp, deepspeed]
models: lenet
datasets: mnist-5k
device: cpu
workers: 2
zero_stage: [1, 3]
steps: 100
repeats: 2
