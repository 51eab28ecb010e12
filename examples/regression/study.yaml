implementations: [pytorch, ddp, gpipe-dist]
models: regression.py:model
datasets: regression.py:data
workers: 2
batch_size: 32
epochs: 4
lr: 0.02
