# How does a script for transformers' Trainer scale?
implementations: script
script: train_transformers.py --batch-size {batch_size_per_worker}
workers: [1, 2]
batch_size: 16
steps: 100
