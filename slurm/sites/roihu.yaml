# Roihu (CSC), GH200 nodes. They are Arm, so install ddlbench on an Arm login node.
# Untried on that machine: written from its public documentation. Check it with `ddlbench doctor`.
needs_account: true
modules: pytorch
python: python3
time_limit: 1h
partition: gpumedium
doctor_partition: gputest
gpus_per_node: 4
gpu_request: "--gres=gpu:gh200:{gpus}"
cores_per_gpu: 72
memory_per_gpu: 120G
scratch: $LOCAL_SCRATCH
