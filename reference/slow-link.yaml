# A part of the reference study: time to accuracy for a model that is heavy in weights, at 200 Mbit/s.
implementations: [pytorch, ddp, horovod, gpipe-dist, pipedream]
models: vgg11_bn
datasets: mnist-5k
workers: 2
workers_per_node: 1
compression: [none, fp16, bf16, powersgd]
exclude:
  - {implementation: horovod, compression: bf16}
  - {implementation: horovod, compression: powersgd}
batch_size: 32
lr: 0.003
epochs: 2
evals_per_epoch: 16
target: 0.93
stop_at_target: true
pack: true
repeats: auto
budget: 70min
