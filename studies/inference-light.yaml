# Throughput and latency of inference, in a few minutes on 2 cores.
phase: inference
implementations: [pytorch, replicas]
models: lenet
datasets: mnist-5k
device: cpu
workers: 2
scaling: weak
batch_size: [1, 16, 128]
precision: [fp32, bf16]
repeats: 2
