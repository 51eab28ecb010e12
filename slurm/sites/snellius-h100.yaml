# Snellius (SURF), H100 nodes.
# Untried on that machine: written from its public documentation. Check it with `ddlbench doctor`.
extends: snellius
partition: gpu_h100
cores_per_gpu: 16
memory_per_gpu: 180G
