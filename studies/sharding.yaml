# What sharding saves: the memory of a 58-million-parameter model under AdamW. It runs on 2 cores.
implementations: [ddp, fsdp, deepspeed]
models: resnet152
datasets: cifar10
synthetic: true
optimizer: adamw
workers: 2
batch_size: 2
zero_stage: 3
warmup_steps: 1
steps: 2
memory_run: true
breakdown: false
repeats: 1
