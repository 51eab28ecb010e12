# A new Llama, from the config.json beside this file, learns the words of a page of the manual.
# For a pretrained model and its own tokenizer, write hf://NAME under `models`.
implementations: [ddp, fsdp, mesh]
models: .
datasets: ../../docs/studies.md
sequence_length: 16
workers: 2
tensor_parallel: [1, 2]
pipeline_parallel: [1, 2]
# Those two would be fsdp again, and four workers.
exclude:
  - {implementation: mesh, tensor_parallel: 1, pipeline_parallel: 1}
  - {implementation: mesh, tensor_parallel: 2, pipeline_parallel: 2}
lr: 0.003
epochs: 2
