# ddlbench from conda-forge, on the CPU. From the root of the checkout:
#
#   micromamba create -f environment.yml      (or conda env create)
#   micromamba activate ddlbench
#   ddlbench build-horovod      (optional)
name: ddlbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch>=2.9=cpu*
  - torchvision>=0.24=cpu*
  - altair>=5.5
  - ipykernel
  - ipywidgets>=8
  - jinja2
  - jupyterlab
  - mistune>=3
  - mlxtend
  - numpy
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=11
  - psutil
  - pyarrow>=16
  - pydantic>=2.7
  - pyyaml
  - scipy
  - tqdm
  - vl-convert-python>=1.7
  # For building Horovod.
  - cxx-compiler
  - make
  - pip
  - pip:
      - --editable .[deepspeed,lightning,transformers,peft,timm,translation,libsvm]
