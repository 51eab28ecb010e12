# MLBench's LSTM and GPT-2 on WikiText-2, on GPUs; data/README.md says how to get it.
# The LSTM's tied weights rule the pipeline out for it.
implementations: [pytorch, ddp, fsdp, deepspeed, pipedream-flush]
models: [lstm, gpt2]
datasets: wikitext2
workers: [1, 2, 4]
exclude: [{implementation: pipedream-flush, model: lstm}]
lr: 0.0005
schedule: cosine
clip: 0.25
epochs: 10
