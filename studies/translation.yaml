# The speed of MLBench's two translation models on GPUs, on synthetic sentences of 32 tokens.
# docs/translation.md says how to train them to a BLEU on WMT.
implementations: [pytorch, ddp, fsdp, deepspeed, pipedream-flush]
models: [transformer, gnmt]
datasets: tokens
workers: [1, 2, 4]
scaling: weak
precision: bf16
