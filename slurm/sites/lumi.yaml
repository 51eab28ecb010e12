# LUMI (EuroHPC, CSC). Each of a node's eight AMD dies is one worker.
# Untried on that machine: written from its public documentation. Check it with `ddlbench doctor`.
module_path: /appl/local/csc/modulefiles/
needs_account: true
modules: pytorch
python: python3
time_limit: 1h
partition: small-g
doctor_partition: dev-g
gpus_per_node: 8
cores_per_gpu: 7
memory_per_gpu: 60G
core_binding: [49-55, 57-63, 17-23, 25-31, 1-7, 9-15, 33-39, 41-47]  # the cores nearest each die
container_command: singularity exec --rocm
