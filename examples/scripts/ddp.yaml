# How does a plain DDP script scale?
implementations: script
script: train_ddp.py --batch-size {batch_size_per_worker}
workers: [1, 2]
batch_size: 64
steps: 100
