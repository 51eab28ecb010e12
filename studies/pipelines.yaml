# The five pipeline schedules beside data parallelism, on a model that is heavy in weights.
implementations: [pytorch, ddp, gpipe, gpipe-dist, pipedream-flush, pipedream, pipedream-2bw]
models: vgg11
datasets: cifar10
synthetic: true
workers: 2
batch_size: 32
microbatches: 4
steps: 10  # This is for CPUs. On GPUs, add --set steps= to get the default.
lr: 0.001
trace: true
memory_run: true
repeats: 3
