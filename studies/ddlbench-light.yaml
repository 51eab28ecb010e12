# DDLBench's four implementations on its six models, cut down for a laptop's CPU. The batches are
# small and the runs short, so read it as a first look; studies/ddlbench.yaml is the real thing.
implementations: [pytorch, horovod, gpipe, pipedream]
models: [resnet18, resnet50, resnet152, vgg11, vgg16, mobilenetv2]
datasets: cifar10
synthetic: true
device: cpu
workers: 2
batch_size: 8
steps: 4
warmup_steps: 2
lr: 0.001
repeats: 2
