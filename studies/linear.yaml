# MLBench's logistic regression on epsilon, with 100 samples per worker. data/README.md says how to
# get the data. For DLBS's perceptrons:
# --set models=deep-mnist datasets=mnist
# --set models=acoustic-model datasets=acoustic-frames steps=200
implementations: [pytorch, ddp, allreduce, horovod]
models: logistic
datasets: epsilon
workers: [1, 2, 4, 8]
scaling: weak
epochs: 20
