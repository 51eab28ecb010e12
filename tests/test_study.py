"""Study files as people type them, and the runs that they expand to."""

import json
from pathlib import Path

import pytest
from helpers import ROOT, write_workload
from hypothesis import given
from hypothesis import strategies as st

from ddlbench import InputError, Study
from ddlbench.app.workflow import plan_study
from ddlbench.study import files
from ddlbench.study.expansion import combinations


def load(tmp_path, content, **changes):
    (tmp_path / "s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Study.load(tmp_path / "s.yaml", **changes)


def planned(**keys):
    return plan_study(Study(**{"repeats": 1, "device": "cpu", "synthetic": True} | keys))


def configs(**keys):
    return [task.config for task in planned(**keys).runs]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("workers: 2", [2]),
        ('workers: "1,2,4"', [1, 2, 4]),
        ("workers: 1 2  4", [1, 2, 4]),
        ("workers: [1, '2', 2.0]", [1, 2]),
        ("workers:\n\t- 1\n\t- 2", [1, 2]),
        ("Batch-Size: 64,128", [64, 128]),
        ("batch_size: 1,024", [1024]),
        ("steps: [1e3, 2_000, 3k]", [1000, 2000, 3000]),
        ("lr: [1e-3, .5, 1E-2]", [0.001, 0.5, 0.01]),
        ("lr: 0.1, 0.01", [0.1, 0.01]),
        ("target: 93 %", [0.93]),
        ("timeout: 10:00", 600),
        ("timeout: 1-01:00:00", 90000),
        ("timeout: 2h", 7200),
        ("memory_limit: [1GiB, 2 GB]", [2**30, 2 * 10**9]),
        ("models: MobileNet_V2, ResNet-18", ["mobilenetv2", "resnet18"]),
        ("models: Inception_V3", ["inception_v3"]),
        ("datasets: \u201cCIFAR-10\u201d", ["cifar10"]),
        ("implementations: PipeDream_2BW", ["pipedream-2bw"]),
        ("synthetic: [No, JPEG]", [False, "jpeg"]),
        ("layout: [3-1, 4, Auto]", ["3-1", "4", "auto"]),
        ("cuts: [3, 7]", [[3, 7]]),
        ("cuts: [[3], [7]]", [[3], [7]]),
        ("epochs:", None),
        ("exclude: {Model: LeNet, workers: [2, 4]}", [{"models": ["lenet"], "workers": [2, 4]}]),
    ],
)
def test_spellings(tmp_path, line, expected):
    study = load(tmp_path, line)
    assert getattr(study, line.split(":")[0].lower().replace("-", "_")) == expected
    assert load(tmp_path, study.to_yaml()) == study


def test_all():
    assert len(Study(implementations="ALL").implementations) == 12


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows_or_as_json(tmp_path, encoding):
    text = (ROOT / "studies" / "quickstart.yaml").read_text() + "# café\n"
    clean = Study.load("quickstart")
    assert load(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == clean
    assert load(tmp_path, json.dumps(clean.given(), indent="\t").encode(encoding)) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("worker: 2", 'unknown key "worker"; did you mean "workers"'),
        ("models: resnet81", 'unknown model "resnet81"; did you mean "resnet18"'),
        ("implementations: horovd", 'did you mean "horovod"'),
        ("datasets: cifar", 'did you mean "cifar10"'),
        ("site: slrum", 'did you mean "slurm"'),
        ("lr: 1\nsteps: 2\nlr: 2", '"lr" is given twice, on lines 1 and 3'),
        ('{"lr": 1, "lr": 2}', "given twice"),
        ("lr: 1\nLR: 2", "given twice"),
        ("workers: 0", "workers: must be greater than or equal to 1"),
        ("workers: 1.5", "not a whole number"),
        ("workers: true", "not a number"),
        ("workers: []", "is empty"),
        ("repeats: [1, 2]", "takes one value"),
        ("lr: nan", "not a number"),
        ("momentum: 1", "less than 1"),
        ("weight_decay: 0,0005", "ambiguous"),
        ("lr: [0,01]", "ambiguous"),
        ("steps: 1,500", r"write 1500 or \[1, 500\]"),
        ("steps: 1.000", "ambiguous"),
        ("batch_size: [1,024]", "ambiguous"),
        ("steps: 5\nepochs: 1", "keep one"),
        ("layout: 2x2", "as in 3-1"),
        ("cuts: [4, 2]", "rise"),
        ("datasets: gone.npz", "gone.npz does not exist"),
        ("models: gone.py:make", "gone.py does not exist"),
        ("exclude: {implementation: gpip}", 'did you mean "gpipe"'),
        ("exclude: gpipe", "each entry must be like"),
        ("workers: [1, 2", "line 1"),
        ("- lenet", "key: value"),
        ("# nothing", "is empty"),
        ("a: &a [1]\nb: &b [*a, *a]\nc: [*b, *b]", "alias"),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_bad_input_is_named_in_one_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"^s.yaml: .*{message}") as error:
        load(tmp_path, content)
    assert "\n" not in str(error.value)


@given(st.sampled_from(list(Study.model_fields)), st.text("01.,-:[]{}e%k a\"'", max_size=8))
def test_no_value_gives_a_traceback(key, text):
    try:
        study = Study(**files.parse(f"{key}: {text}"))
    except InputError as error:
        assert str(error)
    else:
        assert Study(**files.parse(study.to_yaml())) == study


def test_paths_start_from_the_file_but_changes_from_the_working_folder(tmp_path, monkeypatch):
    write_workload(tmp_path)
    monkeypatch.chdir(ROOT)
    study = load(tmp_path, "models: net.py:mlp\ndatasets: points.npz", data_dir="here")
    assert (study.models, study.data_dir) == ([f"{tmp_path}/net.py:mlp"], str(ROOT / "here"))


def test_asking_for_steps_puts_the_files_epochs_aside():
    study = Study.load("quickstart", steps=3)
    assert (study.steps, study.epochs, study.target) == ([3], None, None)


@pytest.mark.parametrize("path", sorted((ROOT / "studies").glob("*.yaml")), ids=lambda p: p.stem)
def test_shipped_studies_expand(path):
    assert len(combinations(Study.load(path.stem))) > 1


def test_the_limit_on_runs():
    assert len(combinations(Study(steps=range(1, 101), repeats=100))) == 100
    for keys in (
        {"steps": range(1, 101), "repeats": 101},
        dict.fromkeys(["steps", "lr", "threads"], range(1, 9999)),
    ):
        for exclude in ([], [{"workers": 2}]):
            with pytest.raises(InputError, match="the limit is 10,000"):
                combinations(Study(**keys, exclude=exclude))


def test_an_ignored_key_neither_multiplies_nor_enters_the_id():
    keys = {"implementations": ["pytorch", "ddp", "gpipe"], "workers": [2, 4]}
    few, many = configs(**keys), configs(**keys, microbatches=[4, 16], layout="auto")
    assert [c.implementation for c in many] == ["pytorch", "ddp", "ddp", *["gpipe"] * 4]
    assert [c.id for c in few[:3]] == [c.id for c in many[:3]]


def test_ids_survive_growth_and_moving_but_not_editing(tmp_path):
    def ids(folder, **keys):
        return {task.id for task in planned(**folder | keys).runs}

    here, there = ((tmp_path / name).mkdir() or write_workload(tmp_path / name) for name in "ab")
    assert ids(here) == ids(there) < ids(here, repeats=2, implementations="pytorch,ddp", timeout=9)
    assert not ids(here) & ids(here, seed=1)
    with (tmp_path / "b" / "net.py").open("a") as file:
        file.write("# edited")
    assert not ids(here) & ids(there)


def test_recipes_and_scaling():
    (weak,) = configs(
        datasets="imagenet", implementations="ddp", workers=16, scaling="weak", epochs=1
    )
    assert (weak.global_batch, weak.peak_lr, weak.schedule, weak.target) == (512, 0.2, "step", None)
    (given_lr,) = configs(datasets="imagenet", lr=0.5, epochs=1)
    assert (given_lr.peak_lr, given_lr.schedule) == (0.5, "constant")
    assert configs(datasets="highres", synthetic=False)[0].synthetic == "noise"
    assert configs(implementations="pipedream", workers=8)[0].warmup_steps >= 8


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"workers": 11}, "11 stages are more than the 10 layers"),
        ({"workers": 4, "layout": "2-1"}, "adds up to 3 workers, not 4"),
        ({"workers": 4, "layout": "3-1", "batch_size": 2}, "batch of 2 cannot be split into 3"),
        ({"cuts": [2, 4]}, "make 3 stages, not 2"),
        ({"cuts": 10}, "past the 10 layers"),
        ({"workers_per_node": 1}, "needs 2 nodes, and local has 1"),
        ({"models": "alexnet"}, "alexnet cannot take 1x28x28"),
        ({"epochs": 1, "warmup_steps": 62}, "leave none to time"),
        ({"implementations": "ddp", "workers": 3, "batch_size": 2}, "cannot be split"),
        ({"implementations": "gpipe", "batch_size": 9, "microbatches": 4}, "cannot split"),
        ({"implementations": "gpipe-dist", "workers": 4, "layout": "3-1"}, "equal replicas"),
        ({"implementations": "pipedream-flush", "microbatches": 3}, "3 equal micro-batches"),
        ({"implementations": "pipedream-2bw", "microbatches": 1}, "as many micro-batches"),
    ],
)
def test_what_cannot_be_done_is_unsupported_at_planning(keys, reason):
    (found,) = planned(**{"implementations": "pipedream", "workers": 2} | keys).unsupported.values()
    assert reason in found


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"batch_size": 5000}, "4000 training samples, fewer than a batch"), ({"target": 93}, "93%")],
)
def test_values_that_the_data_makes_impossible(keys, message):
    with pytest.raises(InputError, match=message):
        planned(**keys)


def test_a_users_folder_cannot_pass_for_a_published_dataset(tmp_path):
    (tmp_path / "mnist").mkdir()
    Path(write_workload(tmp_path)["datasets"]).rename(tmp_path / "mnist" / "points.npz")
    assert (
        configs(datasets=str(tmp_path / "mnist"), batch_size=4)[0].dataset
        == f"{tmp_path.name}/mnist"
    )


def test_a_study_copied_from_a_page_or_typed_in_wide_letters(tmp_path):
    text = "```yaml\r\nmodels: \uff56\uff47\uff4711\r\n```\r\n"
    (tmp_path / "s.yaml").write_bytes(text.encode())
    assert Study.load(tmp_path / "s.yaml") == Study(models="vgg11")
