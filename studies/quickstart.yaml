# Five ways to train a small network on 5,000 real digits. No download; about 2 minutes on 2 cores.
# Most of the network's weights are in one layer, so the ways differ in how much they have to send.
implementations: [pytorch, ddp, horovod, gpipe, pipedream]
datasets: mnist-5k
models: lenet-wide
workers: 2  # pytorch always has one.
device: cpu
microbatches: 4  # for gpipe
epochs: 3
target: 0.93
repeats: auto
budget: 6min
