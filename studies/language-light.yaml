# A small GPT on synthetic tokens, in a few minutes on 2 cores. To see it learn your own text:
# --set datasets=book.txt epochs=3
implementations: [pytorch, ddp, fsdp, pipedream-flush, pipedream]
models: gpt-tiny
datasets: tokens
device: cpu
workers: 2
batch_size: 4
warmup_steps: 2
steps: 8
repeats: 2
