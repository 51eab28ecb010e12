# The second part of the reference study: time to accuracy on the whole of Fashion-MNIST.
implementations: [pytorch, horovod, ddp, gpipe-dist, pipedream]
models: lenet
datasets: fashion-mnist
workers: 2
workers_per_node: 1
epochs: 2
evals_per_epoch: 4
target: 0.88
stop_at_target: true
microbatches: 4
pack: true
repeats: 3
