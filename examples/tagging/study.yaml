implementations: [pytorch, ddp, fsdp]
models: tagging.py:model
datasets: tagging.py:data
workers: 2
batch_size: 32
epochs: 4
lr: 0.3
