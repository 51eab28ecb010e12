# Fine-tuning a Llama of 1.7 billion weights on WikiText-2, on 4 and 8 GPUs; data/README.md says
# how to get the text. The model is downloaded while the study is prepared.
implementations: [fsdp, deepspeed, mesh]
models: hf://HuggingFaceTB/SmolLM2-1.7B
datasets: wikitext2
sequence_length: 1024
batch_size: 32
precision: bf16
workers: [4, 8]
zero_stage: 3
tensor_parallel: [1, 2]
pipeline_parallel: [1, 2]
exclude: [{implementation: mesh, tensor_parallel: 1, pipeline_parallel: 1}]  # That is fsdp.
clip: 1
epochs: 1
