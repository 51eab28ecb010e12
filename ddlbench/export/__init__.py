"""`ddlbench export`: one configuration of a study, as a training script that stands alone.

choosing.py     which configuration, and whether it may be exported
closest.py      what stands in for an implementation that has no script
subject.py      what the other files know about that configuration
inputs.py       checking that the user's code and the study's data are as they were
code.py         the Python files, from templates/
cutting.py      a pipeline's stages, as source code
standalone.py   copying in the definitions that those files take from ddlbench
literals.py     values as source code
job.py          job.sbatch
differences.py  how the script differs from the benchmarked run
writing.py      the folder
"""
