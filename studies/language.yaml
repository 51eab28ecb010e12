# MLBench's LSTM and GPT-2 on WikiText-2, on GPUs; data/README.md says how to get it.
implementations: [pytorch, ddp, fsdp, deepspeed, pipedream-flush]
models: [lstm, gpt2]
datasets: wikitext2
workers: [1, 2, 4]
lr: 0.0005
schedule: cosine
clip: 0.25
epochs: 10
