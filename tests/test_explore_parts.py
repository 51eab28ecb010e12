"""The front end's form, planner and drivers without a browser, and cancelling a study."""

import fcntl
import os
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Event

import made_up
import psutil
import pytest
from helpers import (
    DDLBENCH,
    ROOT,
    ask,
    ddlbench,
    files_in,
    wait_for,
    write_study,
    write_workload,
)

from ddlbench import Study, notebook
from ddlbench.analysis.results import rows
from ddlbench.app import cancelling
from ddlbench.app.explore import driving
from ddlbench.app.explore.designer import Designer
from ddlbench.app.explore.form import Form
from ddlbench.app.explore.state import Observer, Phase
from ddlbench.core import folder as folders
from ddlbench.core import lock
from ddlbench.core.errors import InputError, Trouble
from ddlbench.study import stored

slow = pytest.mark.slow
WAITS_ON_IMPORT = "import pathlib, time\npathlib.Path(__file__ + '.held').touch()\ntime.sleep(600)"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The notebook's folder. Its parent is searched for studies, so that is this test's too."""
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def designer(home):
    with closing(Designer(on_start=lambda folder: None)) as designer:
        yield designer


@pytest.fixture
def started(monkeypatch):
    """The folders in which a driver would have been started."""
    started = []
    monkeypatch.setattr(driving, "_start_driver", lambda folder, _: started.append(folder))
    return started


def answer(designer, label):
    _, buttons = designer.question.box.children
    (button,) = [it for it in buttons.children if it.description == label]
    button.click()
    return button


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def earlier_study(folder):
    made_up.add(folder, "pytorch", 1, [100, 101])
    stored.save(folder, Study(implementations="pytorch", repeats=2).to_yaml())
    return folder


# The form.


def through_the_form(study):
    form = Form(on_change=lambda _: None)
    form.show(study.given())
    return Study(**form.keys())


@pytest.mark.parametrize("file", sorted(ROOT.glob("studies/*.yaml")), ids=lambda file: file.stem)
def test_the_form_keeps_a_shipped_study(file):
    study = Study.load(file)
    assert through_the_form(study).to_yaml() == study.to_yaml()


@pytest.mark.parametrize(
    "keys",
    [
        {"implementations": ["pipedream", "pytorch"], "cuts": [[1, 2], [3, 4]], "layout": "1-1-1"},
        {"batch_size": [100, 200], "workers": [1, 100], "seed": 0, "synthetic": False},
        {"synthetic": [True, "jpeg"], "models": ["resnet32", "vgg11", "lenet"], "lr": 1e-5},
        {"datasets": ["a, b.npz", "mnist", "c;d.npz"], "columns": {"input": ["no", "010"]}},
        {"repeats": "auto", "margin": "7%", "budget": "90min"},
        {"repeats": "auto", "margin": 0.025, "budget": 0.4},
        {"datasets": ["./cifar10", "cifar10"]},
        {"phase": "collectives", "exclude": [{"workers": 2}], "timeout": "1:30:00"},
    ],
)
def test_the_form_keeps_values_that_its_controls_cannot_hold(home, keys):
    (home / "a, b.npz").touch()
    (home / "c;d.npz").touch()
    (home / "cifar10").mkdir()
    study = Study(**keys)
    assert through_the_form(study).to_yaml() == study.to_yaml()


def test_the_form_refuses_a_key_that_is_set_twice_and_an_empty_choice():
    form = Form(on_change=lambda _: None)
    form.other_keys.value = "Workers: 4"
    with pytest.raises(InputError, match="workers is also set in the form"):
        form.keys()
    form.other_keys.value = ""
    form.groups["models"].checkboxes["lenet"].value = False
    with pytest.raises(InputError, match="at least one of the models"):
        form.keys()


def test_a_folder_opens_although_its_model_file_is_gone(designer, home):
    keys = write_workload(home)
    stored.save(earlier_study(home / "old"), Study(**keys).to_yaml())
    (home / "net.py").rename(home / "moved.py")
    designer.open("old")
    (home / "moved.py").rename(home / "net.py")
    assert Study(**designer.form.keys()) == Study(**keys)


def test_a_folder_opens_as_it_was_planned_and_not_as_the_users_file_has_it(designer, home):
    folder = folders.claim(home / "old")
    (folder / "study.yaml").write_text("repeats: 1  # My own comment.")
    stored.save(folder, Study(repeats=5).to_yaml())  # This is what --set repeats=5 leaves.
    designer.open("old")
    assert Study(**designer.form.keys()) == Study(repeats=5)


# Starting.


def test_start_asks_before_it_changes_an_earlier_study(designer, home, started):
    folder = earlier_study(home / "results" / "my-study")
    before = files_in(folder)
    designer.start()
    assert started == [] and files_in(folder) == before
    answer(designer, "Start in my-study-2").click()  # This is a double click.
    assert started == [home / "results" / "my-study-2"] and files_in(folder) == before

    designer.folder.value = "results/my-study"
    designer.start()
    answer(designer, "Change that study")
    assert started[1:] == [folder]


def test_an_answer_is_void_once_the_folder_holds_yet_another_study(designer, home, started):
    folder = earlier_study(home / "results" / "my-study")
    designer.start()
    stored.save(folder, Study(repeats=9).to_yaml())
    answer(designer, "Change that study")
    assert started == [] and "has just changed" in designer.message.value


def test_start_asks_about_results_whose_study_file_is_lost(designer, home, started):
    made_up.add(home / "results" / "my-study", "pytorch", 1, [100])
    designer.start()
    assert started == [] and designer.question.box.children


def test_start_leaves_a_folder_of_other_files_alone(designer, home, started):
    (home / "mine").mkdir()
    (home / "mine" / "thesis.tex").touch()
    designer.folder.value = "mine"
    with pytest.raises(InputError, match=r"holds thesis\.tex"):
        designer.start()
    assert started == [] and os.listdir(home / "mine") == ["thesis.tex"]  # noqa: PTH208


def test_only_save_writes_a_study_file_and_it_asks_first(designer, home, started):
    file = home / "my-study.yaml"
    file.write_text("# Mine.")
    designer.start()
    designer.save()
    assert file.read_text() == "# Mine."
    answer(designer, "Replace my-study.yaml")
    assert Study.load(file).workers == [1, 2]


@slow
def test_many_views_start_one_driver_which_can_be_cancelled_at_once(home):
    study = Study(**write_workload(home))
    (home / "net.py").write_text(WAITS_ON_IMPORT)
    folder = folders.claim(home / "out")
    try:
        with ThreadPoolExecutor() as views:
            list(views.map(lambda _: driving.start(study, folder, None), range(4)))
        with pytest.raises(InputError, match="another study is running"):
            driving.start(Study(), folder, None)
    finally:
        cancelling.cancel(folder, "cancelled")
    assert (folder / driving.LOG).read_text().count(driving.LOG_HEADING) == 1
    state = Observer(folder).state()
    assert (state.phase, state.error, state.can_resume) == (Phase.CANCELLED, None, True)


# Planning.


@slow
def test_the_plan_survives_the_users_code_and_follows_its_files(designer, home):
    def shows(text):
        wait_for(lambda: text in designer.plan.value)

    keys = write_workload(home)
    model = home / "net.py"
    working = model.read_text()
    designer.form.show(keys | {"models": "absent.py:mlp"})
    designer.set_shown(True)
    shows("absent.py does not exist")
    (home / "absent.py").write_text("import sys\nsys.exit(0)")
    shows("importing absent.py exits at absent.py:2")

    model.write_text("import os\nos.kill(os.getpid(), 11)")
    designer.form.show(keys)
    shows("was ended by signal 11")
    model.write_text(
        "import subprocess, time\n"
        "open('child', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))\n"
        "time.sleep(600)"
    )
    shows("Your code is at net.py:3 `time.sleep(600)`")
    child = psutil.Process(int((home / "child").read_text()))

    (home / "settings").mkdir()
    (home / "settings" / "width").write_text("wide")
    model.write_text(working + "\nint(open('settings/width').read())")
    shows("invalid literal")
    wait_for(lambda: has_ended(child))
    (home / "settings" / "width").write_text("16")
    shows("The plan: 1 run")
    model.write_text("import helper")
    shows("No module named")
    (home / "helper.py").write_text("def (")
    shows("helper.py cannot be imported")
    assert not (home / "results").exists()


@slow
def test_a_plan_that_hangs_ends_with_a_kernel_that_is_killed(home):
    keys = write_workload(home)
    (home / "net.py").write_text(WAITS_ON_IMPORT)
    program = (
        "import pathlib, time; from ddlbench.app.explore.planner import Planning\n"
        f"planning = Planning({keys}, pathlib.Path('out'), pathlib.Path.cwd()); time.sleep(600)"
    )
    with running([sys.executable, "-c", program]) as kernel:
        wait_for((home / "net.py.held").exists)
        family = psutil.Process(kernel.pid).children(recursive=True)
    wait_for(lambda: all(map(has_ended, family)))


# Cancelling.


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@slow
@pytest.mark.parametrize(("sigint", "status"), [(signal.SIG_DFL, 130), (signal.SIG_IGN, 143)])
def test_the_command_cancel_stops_a_driver_that_is_preparing(home, sigint, status):
    """A shell's background commands ignore SIGINT."""
    study = write_study(home / "s.yaml", **write_workload(home))
    (home / "net.py").write_text(WAITS_ON_IMPORT)
    command = [*DDLBENCH, "run", study, "--out", "out"]
    with running(command, preexec_fn=lambda: signal.signal(signal.SIGINT, sigint)) as driver:
        wait_for((home / "net.py.held").exists)
        family = psutil.Process(driver.pid).children(recursive=True)
        assert ddlbench("cancel", "out").stdout.startswith("Stopped the process")
        assert not lock.is_driven(home / "out")
        assert driver.wait(120) == status
    wait_for(lambda: all(map(has_ended, family)))
    assert [file.read_text() for file in home.glob("out/.*.lock")] == ["", ""]


def holding_the_lock(folder):
    """A program that survives Ctrl-C, as a notebook's kernel does."""
    program = (
        "import pathlib, sys, time; from ddlbench.core.lock import locked\n"
        "try:\n"
        "    with locked(pathlib.Path(sys.argv[1])): print(flush=True); time.sleep(600)\n"
        "except KeyboardInterrupt: print('interrupted', flush=True); time.sleep(600)"
    )
    return running(
        [sys.executable, "-c", program, folder],
        stdout=subprocess.PIPE,
        cwd=ROOT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_cancel_interrupts_a_notebook_that_has_planned_but_not_yet_submitted(home):
    folder = earlier_study(home / "out")
    next(folder.glob("runs/*/result.json")).unlink()
    with holding_the_lock(folder) as kernel:
        kernel.stdout.readline()
        assert Observer(folder).state().phase is Phase.PREPARING
        assert cancelling.cancel(folder, "cancelled") == cancelling.Cancelled(1, True)
        assert kernel.stdout.readline() == "interrupted\n" and kernel.poll() is None
    assert sorted(run["status"] for run in rows(folder)) == ["cancelled", "ok"]


def test_cancel_stops_a_driver_that_is_between_two_rounds_of_runs(home):
    folder = earlier_study(home / "out")
    with holding_the_lock(folder) as driver:
        driver.stdout.readline()
        assert cancelling.cancel(folder, "cancelled") == cancelling.Cancelled(0, True)
        assert driver.stdout.readline() == "interrupted\n"


def test_cancel_does_not_claim_to_have_stopped_a_driver_that_does_not_answer(home, monkeypatch):
    folder = earlier_study(home / "out")
    (folder / ".driver.lock").write_text("login2")
    monkeypatch.setattr(cancelling, "CANCEL_SECONDS", 0.2)
    with pytest.raises(Trouble, match="on login2 was told to stop"):
        cancelling.cancel(folder, "cancelled")
    # Once its lease has run out, the request is not taken for one to the next driver.
    os.utime(folder / ".driver.lock", (0, 0))
    monkeypatch.setattr(lock, "_REQUEST_SECONDS", 0.01)
    monkeypatch.setattr(lock, "_interrupt_main_thread", (was_interrupted := Event()).set)
    with lock.locked(folder):
        assert not was_interrupted.wait(0.2)
        lock.ask_driver_to_stop(folder)
        assert was_interrupted.wait(120)


def test_a_request_that_meets_a_driver_as_it_lets_go_does_not_hide_its_last_words(home):
    folder = folders.claim(home / "out")
    log = folder / driving.LOG
    # The driver has emptied its lock, and has not yet closed it.
    with (folder / ".run.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        log.write_text(f"{driving.LOG_HEADING}\n{lock.CANCELLED}\n")
        for file in (log, folder / ".run.lock"):
            os.utime(file, (1, 1))
        lock.ask_driver_to_stop(folder)
    assert Observer(folder).state().phase is Phase.CANCELLED


# Watching.


def test_a_killed_driver_is_reported_until_another_has_run(home):
    folder = earlier_study(home / "out")
    with holding_the_lock(folder) as driver:
        driver.stdout.readline()
    state = Observer(folder).state()
    assert state.phase is Phase.FAILED and "was killed" in state.error
    with lock.locked(folder):
        pass
    assert Observer(folder).state().phase is Phase.FINISHED


def test_an_error_in_the_log_counts_only_for_the_driver_that_printed_it(home):
    folder = earlier_study(home / "out")
    log = folder / driving.LOG
    log.write_text(f"{driving.LOG_HEADING}\nStarting 2 tasks.\nddlbench: the disk is full\n")
    # A driver lets go of its lock and prints its error within one tick of the file system's clock.
    (folder / ".run.lock").touch()
    for file in (log, folder / ".run.lock"):
        os.utime(file, ns=(1798605919575976495,) * 2)
    assert Observer(folder).state().error == "the disk is full"
    os.utime(log, (1, 1))
    with lock.locked(folder, "run"):  # This is a command in a terminal.
        pass
    assert Observer(folder).state().error is None
    log.write_text(f"{log.read_text()}{driving.LOG_HEADING}\nNothing to run.\n")
    assert Observer(folder).state().error is None


@slow
@pytest.mark.needs("slurm")
def test_a_detached_study_whose_jobs_end_unseen_is_shown_as_it_is(lab, home):
    (home / "held.yaml").write_text("sbatch_options: --hold")
    study = Study(**write_workload(home), site="held.yaml")
    notebook.benchmark(study, home / "out", detach=True)
    before = files_in(home / "out")
    queued = Observer(home / "out").state()
    assert (queued.phase, queued.can_resume) == (Phase.QUEUED, False)
    ask("scancel", *ask("squeue", "-h", "-o", "%i").split())
    wait_for(lambda: not ask("squeue", "-h"))
    ended = Observer(home / "out").state()
    assert (ended.phase, ended.can_resume) == (Phase.CANCELLED, True)
    assert files_in(home / "out") == before and driving.study_of(home / "out") == study


@slow
def test_a_released_folder_is_resumed_with_only_its_missing_run(home):
    with tarfile.open(ROOT / "tests" / "released" / "finished.tar.xz") as archive:
        archive.extractall(home, filter="data")
    folder = home / "finished"
    missing = next(run for run in rows(folder) if run["implementation"] == "pytorch")
    Path(folder, "runs", missing["run_id"], "result.json").unlink()
    observer = Observer(folder)
    assert (observer.state().phase, observer.state().can_resume) == (Phase.STOPPED, True)
    before = rows(folder)
    driving.resume(folder)
    wait_for(lambda: not observer.state().phase.is_active, seconds=300)
    assert (observer.state().phase, observer.state().error) == (Phase.FINISHED, None)
    pairs = zip(before, rows(folder), strict=True)
    again = [
        new for old, new in pairs if new["status"] == "ok" and old["ended_at"] != new["ended_at"]
    ]
    assert [run["run_id"] for run in again] == [missing["run_id"]]
