# The whole matrix of SURF's DDLBench, for a cluster with four GPUs to a node: --set site=...
#
# Here every implementation does equal work: the same global batch, learning rate and samples.
# The original gave each framework a batch of its own (64, 2048 or 256 on CIFAR-10) and GPipe a
# learning rate 100 times lower, so these figures will differ from its published ones.
implementations: [pytorch, horovod, gpipe, pipedream]
models: [resnet18, resnet50, resnet152, vgg11, vgg16, mobilenetv2]
datasets: [mnist, cifar10, imagenet, highres]
synthetic: jpeg  # as the original: noise in JPEG files, so decoding is timed
workers: [1, 2, 4]
lr: 0.001  # noise cannot be learnt, and a rate that diverges on it would cost the timing
repeats: 3
