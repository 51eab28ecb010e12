# Gradient compression, ranked on time to target, in a few minutes on 2 cores.
implementations: [pytorch, ddp, horovod]
models: lenet-wide
datasets: mnist-5k
device: cpu
workers: 2
compression: [none, fp16, bf16, powersgd]
epochs: 2
evals_per_epoch: 4
target: 0.9
repeats: 2
