# A worker's environment for CPU nodes. Name it in a site file with `conda: ddlbench-cpu`.
#
#   micromamba create -f environments/cpu.yml
#   micromamba run -n ddlbench-cpu python environments/build_horovod.py
name: ddlbench-cpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch>=2.9=cpu*
  - torchvision>=0.24=cpu*
  # For building Horovod.
  - cxx-compiler
  - make
  - pip
  - pip:
      - torchgpipe
