# Puhti (CSC), V100 nodes.
# Untried on that machine: written from its public documentation. Check it with `ddlbench doctor`.
needs_account: true
modules: pytorch
python: python3
time_limit: 1h
partition: gpu
doctor_partition: gputest
gpus_per_node: 4
gpu_request: "--gres=gpu:v100:{gpus},nvme:200"
cores_per_gpu: 10
memory_per_gpu: 80G
scratch: $LOCAL_SCRATCH
