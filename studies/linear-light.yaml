# Logistic regression and DLBS's deep perceptron on real digits, in a few minutes on 2 cores. To use
# your own table or LIBSVM file: --set datasets=a9a target=84%
implementations: [pytorch, ddp, allreduce]
models: [logistic, deep-mnist]
datasets: mnist-5k
device: cpu
workers: 2
batch_size: 100
epochs: 2
target: 85%
repeats: 2
