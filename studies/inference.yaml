# Throughput and latency against batch size and precision, on one GPU and on four.
phase: inference
implementations: [pytorch, replicas]
models: [resnet50, mobilenetv2]
datasets: imagenet
synthetic: true
workers: 4
scaling: weak
batch_size: [1, 8, 32, 128]
precision: [fp32, bf16, fp16]
steps: 1000  # A small batch takes a GPU only a few milliseconds.
