# Both tiny translation models learn a generated pair of languages, in a few minutes on 2 cores.
# To translate your own parallel files: --set datasets=FOLDER target=15
implementations: [pytorch, ddp, pipedream-flush]
models: [transformer-tiny, gnmt-tiny]
datasets: toy-translation
device: cpu
workers: 2
microbatches: 2
epochs: 2
evals_per_epoch: 4
target: 50
repeats: 2
