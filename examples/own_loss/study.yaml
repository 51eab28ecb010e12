implementations: [pytorch, ddp, fsdp]
models: own_loss.py:model
datasets: own_loss.py:data
workers: 2
batch_size: 32
epochs: 4
lr: 0.1
