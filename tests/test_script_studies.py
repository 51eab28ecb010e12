"""Studies of a script: their keys, their plans, and what the commands make of their results."""

import json
import shlex

import pytest
from helpers import benchmark, ddlbench, forked_ranks, write_study, write_workload
from user_scripts import script_keys, write_script

from ddlbench import InputError, Study
from ddlbench.analysis.compare import compare
from ddlbench.analysis.results import rows, rows_of
from ddlbench.analysis.sections import Analysis
from ddlbench.app.explore import plan_summary
from ddlbench.app.explore.form import Form
from ddlbench.app.workflow import plan_study, prepare, verify
from ddlbench.core import script
from ddlbench.core.tasks import load_task

LOOP = "train(join(), epochs(loader(10, drop_last=True)))"


@pytest.fixture
def here(tmp_path, monkeypatch):
    write_script(tmp_path, LOOP)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def plan_of(**keys):
    usual = {"implementations": "script", "script": "train.py", "device": "cpu", "repeats": 1}
    return plan_study(Study(**usual | keys))


@pytest.mark.parametrize(
    "typed",
    [
        """train.py -b {batch_size} --json '{"a": [1, 2]}' $HOME "it's" ''""",
        """[train.py, -b, {batch_size}, --json, '{"a": [1, 2]}', $HOME, "it's", '']""",
    ],
)
def test_a_line_and_a_list_give_the_same_words_wherever_the_study_is_read(tmp_path, typed):
    path = write_script(tmp_path / "my code", LOOP)
    file = path.with_name("study.yaml")
    value = typed if typed.startswith("[") else json.dumps(typed)
    file.write_text(f"implementations: script\nbatch_size: 8\nscript: {value}\n")
    study = Study.load(file)
    words = [str(path), "-b", "{batch_size}", "--json", '{"a": [1, 2]}', "$HOME", "it's", ""]
    assert shlex.split(study.script[0]) == words
    task = prepare(study, tmp_path / "out").tasks[0]
    assert load_task(tmp_path / "out" / task.path) == task
    assert Study.load(tmp_path / "out" / "study.yaml") == study
    assert not (tmp_path / "out" / "data").exists()


@pytest.mark.parametrize(("scaling", "expected"), [("strong", "12 4"), ("weak", "12 12")])
def test_the_batch_follows_the_scaling(here, scaling, expected):
    command = "train.py {batch_size} {batch_size_per_worker}"
    (task,) = plan_of(script=command, workers=3, batch_size=12, scaling=scaling).tasks
    assert script.arguments(task.config) == expected.split()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"script": None}, "needs the key script"),
        ({"implementations": "all"}, "does not list script"),
        ({"script": "missing.py"}, "missing.py does not exist"),
        ({"script": "train.py --name 'open"}, "unbalanced quotes"),
        ({"script": "torchrun train.py"}, "starts the processes itself"),
        ({"script": ["train.py", {"a": 1}]}, "put it in quotes"),
        ({"script": "train.py -b {batch_size}"}, "needs a batch_size"),
        ({"epochs": 1}, "cannot have epochs"),
        ({"target": 0.9}, "cannot have target"),
    ],
)
def test_mistakes_are_reported_at_planning(here, keys, message):
    with pytest.raises(InputError, match=message):
        plan_of(**keys)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"script": "train.py {batch_size_per_worker}", "batch_size": 7}, "no whole number"),
        ({"warmup_steps": 0}, "use warmup_steps: 1"),
        ({"phase": "inference"}, "not for inference"),
    ],
)
def test_what_cannot_be_run_is_unsupported(here, keys, reason):
    (found,) = plan_of(workers=2, **keys).unsupported.values()
    assert reason in found


def test_keys_that_do_not_reach_the_script_are_named_and_multiply_nothing(here):
    plan = plan_of(script="train.py {worker}", precision=["fp32", "bf16"])
    assert len(plan.tasks) == 1
    assert "do not apply to the script: precision" in str(plan.notes)
    assert "did you mean {workers}?" in str(plan.notes)


@pytest.mark.slow
def test_the_id_follows_the_code_and_the_settings_but_not_the_outputs_or_the_folder(here):
    def config_id(folder=here):
        command = [str(folder / "train.py"), "--config=a.json", "b.yaml", "--log", "log.json"]
        return plan_of(script=command).tasks[0].config.id

    write_script(here, "import beside")
    ids = [config_id()]
    for name in ("beside.py", "a.json", "b.yaml", "train.py"):
        with (here / name).open("a") as file:
            file.write("\n# An edit.\n")
        ids.append(config_id())
    assert len(set(ids)) == 5
    (here / "log.json").write_text("{}")
    (here / "moved").mkdir()
    for file in here.glob("*.*"):
        file.rename(here / "moved" / file.name)
    assert config_id(here / "moved") == ids[-1]


def test_verify_and_advise_say_why_not(here):
    file = write_study(here / "study.yaml", implementations="script", script="train.py")
    with pytest.raises(InputError, match="cannot be verified"):
        verify(Study.load(file), here / "checks")
    done = ddlbench("advise", file, "--hardware", "t4")
    assert done.returncode == 2 and "cannot be predicted" in done.stderr


def test_the_front_end_plans_a_script(here):
    form = Form(lambda *_: None)
    for key, group in form.groups.items():
        group.show("script" if key == "implementations" else None)
    form.fields["epochs"].value = ""
    form.other_keys.value = "script: train.py --devices {workers}"
    text = str(plan_summary.summary(Study(**form.keys()), here / "out", "t4"))
    assert "6 runs" in text and "cannot be predicted" in text


@pytest.mark.slow
def test_a_script_beside_other_implementations_stands_apart(tmp_path):
    keys = write_workload(tmp_path) | script_keys(tmp_path, LOOP, "--token", "secret-word")
    keys |= {"implementations": ["pytorch", "script"], "workers": [1, 2], "verify": False}
    out = tmp_path / "out"
    with forked_ranks():
        done = ddlbench("run", write_study(tmp_path / "study.yaml", **keys), "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    title = "train.py on its own data (not of equal work)"
    assert title in done.stdout and title in (out / "report.html").read_text()
    assert "For script on 2 workers, a step took 20 samples" in done.stdout
    assert "weak scaling, against script on 1 worker" in (out / "report.html").read_text()
    answers = json.loads((out / "answer.json").read_text())["answers"]
    ranked = [{entry["implementation"] for entry in it["ranking"]} for it in answers]
    assert ranked == [{"pytorch"}, {"script"}]
    assert [run["samples_per_step"] for run in rows(out)] == [10, 10, 20]

    public = Analysis(out, public=True)
    parts = [*public.answer_in_words(), *public.methods(), *public.verification()]
    text = "\n".join(map(str, [*parts, rows_of(public.stored_runs)]))
    assert "secret-word" not in text and str(tmp_path) not in text
    assert "a step took 20 samples, not the study's global batch of 10, and the rate" in text
    assert "does not know a script's model" in ddlbench("advise", out).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batches", "measure"),
    [("epochs(loader(10))", "throughput"), ("itertools.repeat(DATA[:5])", "step time")],
)
def test_compare_judges_an_edit(tmp_path, batches, measure):
    for name, pause in (("before", 0), ("after", 0.3)):
        body = f"train(join(), (time.sleep({pause}) or batch for batch in {batches}))"
        benchmark(tmp_path / name, **script_keys(tmp_path, body) | {"workers": 1, "steps": 4})
    comparison = compare(tmp_path / "before", tmp_path / "after", 0.05)
    ((judgement,),) = comparison.judgements.values()
    assert judgement.measure.startswith(measure) and judgement.verdict == "regression"
    assert comparison.changes[0].startswith("the script's code")


@pytest.mark.slow
def test_automatic_repeats_are_added_for_a_script(tmp_path):
    """The first two launches of each size contradict each other, and later ones are clear."""
    body = """
        with open(f"launches{WORLD}-{RANK}", "a") as file:
            file.write("x")
            is_slow = (file.tell() == 1) == (WORLD == 1) if file.tell() < 3 else WORLD == 1
        train(join(), (time.sleep(0.2 * is_slow) or batch for batch in epochs(loader(10))))
    """
    keys = script_keys(tmp_path, body) | {"workers": [1, 2], "steps": 2, "repeats": "auto"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ddlbench.app.rounds.MOST_AUTOMATIC_REPEATS", 3)
        runs = benchmark(tmp_path / "out", **keys)
    assert [(run["repeat"], run["status"]) for run in runs].count((2, "ok")) == 2
