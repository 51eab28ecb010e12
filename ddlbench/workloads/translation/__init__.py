"""MLBench's two translation models, and greedy decoding.

Both are called as Hugging Face's sequence-to-sequence models are, with `input_ids`,
`attention_mask` and `labels`. They shift the labels into their decoder's inputs, and return logits.
The names of their layers are the keys of saved weights, so they must not change.
"""
