# Mahti (CSC), A100 nodes.
# Untried on that machine: written from its public documentation. Check it with `ddlbench doctor`.
needs_account: true
modules: pytorch
python: python3
time_limit: 1h
partition:
  - {name: gpusmall, max_nodes: 1, max_gpus: 2}
  - {name: gpumedium}
doctor_partition: gputest
gpus_per_node: 4
gpu_request: "--gres=gpu:a100:{gpus},nvme:200"
cores_per_gpu: 32
scratch: $LOCAL_SCRATCH
