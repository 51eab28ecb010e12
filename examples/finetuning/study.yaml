implementations: [pytorch, ddp, pipedream-flush]
models: finetuning.py:model
datasets: finetuning.py:data
workers: 2
batch_size: 32
epochs: 4
lr: 0.05
