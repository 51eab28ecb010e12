# Five collectives from 4 bytes to 256 MiB, within a node and across nodes: --set site=...
# Add backend: [nccl, mpi] where torch or Horovod was built with MPI.
phase: collectives
implementations: [distributed, horovod]
workers: [2, 4, 8, 16]
