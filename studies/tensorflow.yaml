# PyTorch against TensorFlow on equal work, with and without their compilers, on GPUs: --set site=...
implementations: [pytorch, ddp, tensorflow]
models: [resnet50, vgg16, mobilenetv2]
datasets: imagenet
synthetic: true
workers: [1, 4, 8]
scaling: weak
batch_size: 32
precision: [fp32, bf16]
compile: [false, true]
lr: 0.001
warmup_steps: 10
