"""The commands, study keys, site keys and Python names that the manual of 0.1.0 describes."""

import re
import signal

import pytest
import yaml
from helpers import ddlbench, start_ddlbench, wait_for
from released_files import HERE, write_own_workload

import ddlbench as package
from ddlbench import InputError, Study

FLAGS = {
    "run": ["--set", "--out", "--detach"],
    "plan": ["--set", "--out", "--all-scripts"],
    "advise": ["--set", "--out", "--workers", "--bandwidth", "--scaling"],
    "status": [],
    "cancel": [],
    "results": ["--format", "--all"],
    "report": ["--out", "--public", "--notebook", "--export"],
    "compare": ["--threshold"],
    "verify": ["--set", "--out"],
    "summary": ["--dataset"],
    "support": [],
    "doctor": ["--site", "--data-dir", "--out"],
    "build-horovod": ["--nccl", "--mpi"],
}
IMPLEMENTATIONS = [
    *("pytorch", "ddp", "horovod", "gpipe", "pipedream", "pipedream-2bw", "pipedream-flush"),
    *("gpipe-dist", "fsdp", "deepspeed", "lightning", "allreduce", "replicas", "distributed"),
]
COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "broadcast", "point-to-point"]

# For each study key: its default, a value as a user may write it, and what that is read as.
KEYS = {
    "site": ("local", "LUMI", "lumi"),
    "phase": (["training"], "inference,collectives", ["inference", "collectives"]),
    "implementations": (["pytorch"], "DDP, pipedream_2bw", ["ddp", "pipedream-2bw"]),
    "datasets": (["mnist-5k"], ["CIFAR-10", "fashion_mnist"], ["cifar10", "fashion-mnist"]),
    "models": (["lenet"], "ResNet-20", ["resnet20"]),
    "synthetic": ([False], [True, "jpeg"], [True, "jpeg"]),
    "sequence_length": (None, 128, [128]),
    "data_dir": (None, "/datasets", "/datasets"),
    "workers": ([1], "1,2,4", [1, 2, 4]),
    "workers_per_node": (None, 2, [2]),
    "device": (["auto"], ["cpu", "cuda"], ["cpu", "cuda"]),
    "threads": (None, 4, [4]),
    "precision": (["fp32"], ["bf16", "FP16"], ["bf16", "fp16"]),
    "compile": ([False], "true", [True]),
    "tuned": ([True], False, [False]),
    "tf32": (None, False, [False]),
    "backend": (None, "gloo,nccl,mpi", ["gloo", "nccl", "mpi"]),
    "batch_size": (None, "1k", [1000]),
    "scaling": (["strong"], "weak", ["weak"]),
    "steps": (None, "1e3", [1000]),
    "warmup_steps": (None, 0, [0]),
    "epochs": (None, "1_000", [1000]),
    "target": (None, "93%", [0.93]),
    "evals_per_epoch": (None, 2, [2]),
    "stop_at_target": (None, True, [True]),
    "optimizer": (None, ["SGD", "AdamW"], ["sgd", "adamw"]),
    "clip": (None, 0.25, [0.25]),
    "lr": (None, "1e-3", [0.001]),
    "momentum": (None, 0, [0.0]),
    "weight_decay": (None, "5e-4", [0.0005]),
    "schedule": (None, "constant,cosine,step", ["constant", "cosine", "step"]),
    "accumulation": ([1], 4, [4]),
    "sharding": (["all"], "node", ["node"]),
    "zero_stage": ([2], [0, 3], [0, 3]),
    "microbatches": (None, 8, [8]),
    "layout": (["straight"], ["3-1", "auto"], ["3-1", "auto"]),
    "cuts": (None, [3, 7], [[3, 7]]),
    "memory_limit": (None, "16GiB", [17179869184]),
    "checkpoint": (["never"], "except-last,always", ["except_last", "always"]),
    "deferred_batch_norm": ([False], True, [True]),
    "stage_data": ([False], True, [True]),
    "collectives": (COLLECTIVES, "broadcast", ["broadcast"]),
    "max_message": (268435456, "1MiB", 1048576),
    "repeats": (3, "5", 5),
    "seed": (0, 7, 7),
    "exclude": (
        [],
        [{"implementation": "gpipe", "workers": [4, 8]}],
        [{"implementations": ["gpipe"], "workers": [4, 8]}],
    ),
    "timeout": (None, "1:30:00", 5400.0),
    "stall_timeout": (1800.0, "10min", 600.0),
    "pack": (None, True, True),
    "each_node": (False, True, True),
    "save_weights": (False, True, True),
    "verify": (True, "false", False),
    "breakdown": (True, False, False),
    "trace": (False, True, True),
    "memory_run": (False, True, True),
    "profile": (False, True, True),
}

SITE = """
extends: parent.yaml
name: mine
account: project_1
needs_account: true
qos: normal
partition:
  - {name: small, max_nodes: 1, max_gpus: 2, max_time: "4:00:00", default_time: 30min}
  - {name: large, max_nodes: 8}
doctor_partition: test
report_partition: serial
time_limit: "2:00:00"
max_jobs: 10
one_at_a_time: true
nodes: 8
cores_per_node: 16
gpus_per_node: 2
gpu_request: "--gres=gpu:a100:{gpus}"
cores_per_gpu: 6
memory_per_gpu: 80G
exclusive: true
core_binding: cores
interface: ib0
sbatch_options: [--constraint=fast]
srun_options: [--mpi=pmix]
module_path: /apps/modules
modules: [pytorch/2.9]
setup: ulimit -n 4096
env: {NCCL_DEBUG: WARN}
python: /apps/bin/python
container_command: singularity exec
environments:
  horovod: {image: worker.sif}
  fsdp: {conda: env, modules: [cuda/13], setup: umask 027, env: {OWN: "1"}}
launcher_python: /usr/bin/python3.11
data_dir: datasets
scratch: $LOCAL_SCRATCH
price: 2.5
currency: EUR
billing_units: 60
"""
SCRIPT_PARTS = [
    *("--account=project_1", "--qos=normal", "--partition=large", "--time=120", "--nodes=2"),
    *("--gres=gpu:a100:2", "--cpus-per-task=6", "--mem=163840M", "--exclusive"),
    *("--cpu-bind=cores", "NCCL_SOCKET_IFNAME=ib0", "--constraint=fast", "--mpi=pmix"),
    *("module use /apps/modules", "module load pytorch/2.9", "ulimit -n 4096", "NCCL_DEBUG=WARN"),
    *("INHERITED=1", "/apps/bin/python", "singularity exec --nv", "worker.sif", "env/bin/python"),
    *("module load cuda/13", "umask 027", "OWN=1", "/usr/bin/python3.11", "$LOCAL_SCRATCH"),
]


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    done = ddlbench(command, "--help")
    assert done.returncode == 0, done.stderr
    assert {*FLAGS[command], "--help"} <= set(re.findall(r"--[\w-]+", done.stdout))


def test_the_version_is_printed():
    done = ddlbench("--version")
    assert (done.returncode, done.stdout.split()) == (0, ["ddlbench", package.__version__])


def test_support_lists_every_implementation():
    done = ddlbench("support")
    assert done.returncode == 0, done.stderr
    assert set(IMPLEMENTATIONS) <= set(re.findall(r"(?m)^\| (\S+) ", done.stdout))


@pytest.mark.parametrize(
    "command",
    [
        "no-such-command",
        "run quickstart",
        "run missing.yaml --out out",
        "run quickstart --out out --set repeats=1 wrokers=2",
        "plan quickstart --set workers=0 --set repeats=1",
        "status missing",
        "results missing",
        "report missing",
        "compare missing missing",
    ],
)
def test_bad_input_exits_2_and_writes_nothing(command, tmp_path):
    done = ddlbench(*command.split(), cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr and "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_an_interrupted_run_exits_130(tmp_path):
    with start_ddlbench("run", "quickstart", "--out", tmp_path / "out") as process:
        try:
            wait_for((tmp_path / "out" / "plan.json").exists)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


@pytest.mark.slow
def test_every_site_key_is_accepted_and_shapes_the_job_scripts(tmp_path):
    (tmp_path / "site.yaml").write_text(SITE)
    (tmp_path / "parent.yaml").write_text("env: {INHERITED: 1}\n")
    (tmp_path / "env" / "bin").mkdir(parents=True)
    (tmp_path / "env" / "bin" / "python").touch()
    (tmp_path / "worker.sif").touch()
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(write_own_workload(tmp_path)))
    changes = ["site=site.yaml", "implementations=ddp,horovod,fsdp", "workers=4", "stage_data=true"]
    done = ddlbench("plan", "study.yaml", "--all-scripts", "--set", *changes, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [part for part in SCRIPT_PARTS if part not in done.stdout] == []


@pytest.mark.parametrize(
    "site", ["local", "slurm", "snellius", "snellius-h100", "puhti", "mahti", "lumi", "roihu"]
)
def test_a_shipped_site_keeps_its_name(site):
    assert Study(site=site).site == site


@pytest.mark.parametrize("name", ["ddlbench", "frameworks", "language", "inference", "collectives"])
def test_a_shipped_study_for_gpus_keeps_its_name(name):
    assert max(Study.load(name).workers) >= 4


@pytest.mark.parametrize("key", KEYS)
def test_a_study_key_keeps_its_default_and_its_spelling(key):
    default, written, read = KEYS[key]
    assert getattr(Study(), key) == default
    needs = {"phase": "collectives"} if key == "collectives" else {}
    study = Study(**needs, **{key: written})
    assert getattr(study, key) == read
    assert Study(**study.given()) == study
    assert Study(**yaml.safe_load(study.to_yaml())) == study


def test_given_holds_the_keys_that_were_set_with_single_values_unwrapped():
    study = Study(workers=[2], implementations="pytorch,ddp", cuts=[3], repeats=3, lr=None)
    given = {"implementations": ["pytorch", "ddp"], "workers": 2, "cuts": [[3]], "repeats": 3}
    assert study.given() == given
    assert yaml.safe_load(study.to_yaml()) == given


def test_studies_are_equal_if_their_values_are():
    assert Study(workers=2, batch_size=8) == Study(**{"Workers": "2", "batch-size": [8]})
    assert Study(repeats=3) == Study()
    assert Study(workers=2) != Study(workers=4)


def test_a_study_cannot_be_changed():
    study = Study()
    with pytest.raises((ValueError, AttributeError)):
        study.repeats = 5


def test_load_reads_yaml_and_json_with_paths_relative_to_the_file(tmp_path):
    study = Study(**write_own_workload(tmp_path), workers=2)
    (tmp_path / "s.yaml").write_text("models: net.py:factory\ndatasets: points.npz\nworkers: 2\n")
    (tmp_path / "s.json").write_text('{"models": "net.py:factory", "datasets": "points.npz"}')
    assert Study.load(tmp_path / "s.yaml") == study
    assert Study.load(str(tmp_path / "s.json"), workers=2) == study


def test_load_puts_the_other_kind_of_run_aside():
    speed = Study.load(HERE / "quickstart.yaml", steps=5)
    assert (speed.steps, speed.epochs, speed.target, speed.workers) == ([5], None, None, [1, 2])
    convergence = Study.load("pipelines", epochs=1)
    assert (convergence.steps, convergence.epochs) == (None, [1])


@pytest.mark.parametrize(
    "keys",
    [
        {"wrokers": 2},
        {"workers": 0},
        {"implementations": "nothing"},
        {"steps": "1,500"},
        {"lr": "0,01"},
        {"steps": 5, "epochs": 1},
    ],
)
def test_bad_keys_raise_an_input_error_which_is_a_value_error(keys):
    with pytest.raises(InputError) as raised:
        Study(**keys)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("study", ["quickstart", Study()], ids=["name", "study"])
def test_run_checks_its_changes_before_it_writes_anything(study, tmp_path):
    with pytest.raises(InputError):
        package.run(study, tmp_path / "out", detach=False, workers=0)
    assert not (tmp_path / "out").exists()


def test_the_package_exports_the_released_names():
    names = {"InputError", "Study", "load_collectives", "load_curves", "load_results", "run"}
    assert names <= set(package.__all__)
