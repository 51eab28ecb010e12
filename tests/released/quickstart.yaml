# Five ways to train a small network on 5,000 real digits. No download; a few minutes on 2 cores.
implementations: [pytorch, ddp, horovod, gpipe, pipedream]
datasets: mnist-5k
models: lenet
workers: [1, 2]
device: cpu
epochs: 4
evals_per_epoch: 2
target: 0.93
repeats: 3
trace: true
