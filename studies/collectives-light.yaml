# Five collectives up to 16 MiB, in a minute or two on 2 cores.
phase: collectives
implementations: [distributed, horovod]
device: cpu
workers: 2
max_message: 16MiB
