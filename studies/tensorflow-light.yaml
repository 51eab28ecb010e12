# PyTorch against TensorFlow on equal work, in a few minutes on 2 cores.
implementations: [pytorch, ddp, tensorflow]
models: lenet
datasets: mnist-5k
device: cpu
workers: [1, 2]
exclude: [{implementation: ddp, workers: 1}]
epochs: 4
repeats: 2
