# A first study for a cluster: --set site=... It takes GPUs where the site has them, so it is valid
# on a partition that accepts only GPU jobs. The workers need only torch and torchvision, and
# nothing is downloaded.
implementations: [pytorch, ddp, fsdp, pipedream]
datasets: mnist-5k
models: lenet
workers: [1, 2]
epochs: 30  # An epoch has 62 steps, and a GPU needs only about a millisecond for each.
target: 0.93
repeats: 3
pack: true
timeout: 4min
