# PyTorch against TensorFlow on equal work: the same weights, batches and update rule.
implementations: [pytorch, ddp, tensorflow]
models: lenet
datasets: mnist-5k
workers: [1, 2]
epochs: 2
repeats: 2
