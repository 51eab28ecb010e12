# distilgpt2 with LoRA on synthetic tokens, in some minutes on 2 cores. It downloads 350 MB.
# To see it learn your own text: --set datasets=book.txt epochs=1
implementations: [ddp, fsdp, pipedream, mesh]
models: hf://distilbert/distilgpt2
datasets: tokens
sequence_length: 32
lora: 8
device: cpu
workers: 2
tensor_parallel: 2
batch_size: 4
steps: 6
repeats: 2
