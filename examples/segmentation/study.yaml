implementations: [pytorch, ddp, pipedream-flush]
models: segmentation.py:model
datasets: segmentation.py:data
workers: 2
batch_size: 32
epochs: 4
lr: 0.2
