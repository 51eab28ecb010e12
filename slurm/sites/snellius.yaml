# Snellius (SURF), A100 nodes. Name your own Python with `python`, `conda` or `image`.
# Untried on that machine: written from its public documentation. Check it with `ddlbench doctor`.
partition: gpu_a100
gpus_per_node: 4
cores_per_gpu: 18
memory_per_gpu: 120G
time_limit: 1h
scratch: $TMPDIR
