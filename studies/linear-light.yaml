# Logistic regression on real digits, in a few minutes on 2 cores. For your own table or LIBSVM file:
# --set datasets=a9a target=84%
# For DLBS's perceptron: --set models=deep-mnist epochs=2 lr=0.01 weight_decay=0
implementations: [pytorch, ddp, allreduce]
models: logistic
datasets: mnist-5k
device: cpu
workers: 2
batch_size: 50
lr: 0.001
schedule: cosine
weight_decay: 0.01
epochs: 60
target: 89%
repeats: 2
