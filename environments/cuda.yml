# A worker's environment for NVIDIA GPUs. Name it in a site file with `conda: ddlbench-cuda`.
#
#   micromamba create -f environments/cuda.yml
#   micromamba run -n ddlbench-cuda python environments/build_horovod.py --nccl
#
# On a login node with no GPU, set CONDA_OVERRIDE_CUDA to the nodes' CUDA version first. Untried on a GPU.
name: ddlbench-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch>=2.9=cuda*
  - torchvision>=0.24=cuda*
  # For building Horovod.
  - cuda-cudart-dev
  - cuda-libraries-dev
  - cuda-nvcc
  - nccl
  - cxx-compiler
  - make
  - pip
  - pip:
      - torchgpipe
