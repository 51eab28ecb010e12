implementations: [pytorch, ddp]
models: contrastive.py:model
datasets: contrastive.py:data
workers: 2
batch_size: 32
epochs: 4
lr: 0.1
