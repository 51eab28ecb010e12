# How does a Lightning script scale?
implementations: script
script: train_lightning.py --batch-size {batch_size_per_worker} --devices {workers_per_node} --nodes {nodes}
workers: [1, 2]
batch_size: 64
steps: 100
