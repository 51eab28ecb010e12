# A part of the reference study: one language model under DDP, FSDP, a pipeline and tensor parallelism.
implementations: [pytorch, ddp, fsdp, mesh]
models: .
datasets: tokens
sequence_length: 64
batch_size: 16
workers: 2
workers_per_node: 1
tensor_parallel: [1, 2]
pipeline_parallel: [1, 2]
# Those two would be fsdp again, and four workers.
exclude:
  - {implementation: mesh, tensor_parallel: 1, pipeline_parallel: 1}
  - {implementation: mesh, tensor_parallel: 2, pipeline_parallel: 2}
microbatches: 8
warmup_steps: 3
steps: 12
pack: true
repeats: auto
budget: 30min
