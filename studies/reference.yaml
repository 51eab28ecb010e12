# When does a pipeline beat data parallelism? vgg11 is heavy in weights, resnet20 in activations.
# `make reference` runs it on three links, with `repeats: auto`.
# torchgpipe cannot leave a node, so GPipe is gpipe-dist.
implementations: [pytorch, horovod, ddp, gpipe-dist, pipedream]
models: [vgg11, resnet20]
datasets: cifar10
synthetic: true
workers: 2
workers_per_node: 1
batch_size: 32
warmup_steps: 3
steps: [8, 30]
exclude: [{model: vgg11, steps: 30}, {model: resnet20, steps: 8}]
lr: 0.001
pack: true
repeats: 3
