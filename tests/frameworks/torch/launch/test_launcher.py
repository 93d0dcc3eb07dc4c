"""The launcher. It waits here for `colorsys` and not for PyTorch, which takes seconds to import."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap

import pytest
from support.checked import processes_with

from gradgate._launch.launcher import launch

OBSERVER = """
import colorsys, os

class Counting:
    '''Counts the calls of colorsys.tick(), and stops at the setting.'''

    def __init__(self, channel):
        self.channel, self.ticks = channel, 0
        colorsys.tick = self.tick

    def tick(self, peers=1):
        self.ticks += 1
        self.channel.save_now_and_then(lambda: self.ticks)
        most = self.channel.settings
        if most and sum(self.channel.earlier()) + self.ticks >= most:
            self.finish()
            self.channel.stop(peers)

    def finish(self):
        if self.ticks:
            self.channel.save(self.ticks)

    def abandon(self):
        del colorsys.tick
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Writes main.py, runs a line of the shell, and makes sure that nothing is left behind."""
    (tmp_path / "temporary").mkdir()
    (tmp_path / "counting.py").write_text(OBSERVER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)

    def run(program, line="python main.py", most=None, **options):
        (tmp_path / "main.py").write_text(textwrap.dedent(program))
        return launch(["sh", "-c", line], "counting:Counting", most, package="colorsys", **options)

    yield run
    assert not processes_with(tmp_path)
    assert not os.listdir(tmp_path / "temporary")


TICKS = "import colorsys, sys\nfor _ in range(int(sys.argv[1])): colorsys.tick()\n"


def test_each_process_gives_its_result_in_order_and_the_status_is_the_commands(run):
    outcome = run(TICKS, "python main.py 3 && python main.py 0 && python main.py 2; exit 7")
    assert (outcome.results, outcome.status, outcome.was_stopped) == ([3, 2], 7, False)
    assert (outcome.observers, outcome.unwatched, outcome.interrupted_by) == (3, [], None)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_children_of_multiprocessing_get_observers_of_their_own(run, method):
    program = f"""
        import colorsys, multiprocessing
        def work(ticks):
            for _ in range(ticks):
                colorsys.tick()
        if __name__ == "__main__":
            work(1)
            for ticks in (200, 0):
                child = multiprocessing.get_context("{method}").Process(target=work, args=[ticks])
                child.start(), child.join()
    """
    assert run(program).results == [1, 200]


@pytest.mark.parametrize(
    ("ending", "status"), [("os._exit(3)", 3), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", -9)]
)
def test_a_result_outlives_any_end_of_its_process(run, ending, status):
    outcome = run(f"import colorsys, os; colorsys.tick(); {ending}", "exec python main.py")
    assert (outcome.results, outcome.status) == ([1], status)


def test_a_stop_unwinds_every_python_and_lets_nothing_go_on(run, capfd, tmp_path):
    program = """
        import colorsys, multiprocessing, sys, tempfile, time
        def work(rank, queue):
            time.sleep(0.5 * rank)
            notes = open(f"notes{rank}", "w")
            notes.write("kept")
            while True:
                colorsys.tick(peers=2)
        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            queue = context.SimpleQueue()
            with tempfile.TemporaryDirectory():
                print("before")
                ranks = [context.Process(target=work, args=[rank, queue]) for rank in range(2)]
                [rank.start() for rank in ranks], [rank.join() for rank in ranks]
                print("went on")
    """
    outcome = run(program, "sleep 100 & python main.py | cat; echo went on", most=5)
    assert (outcome.results, outcome.status, outcome.was_stopped) == ([5, 5], 0, True)
    assert tuple(capfd.readouterr()) == ("before\n", "")
    assert (tmp_path / "notes0").read_text() == (tmp_path / "notes1").read_text() == "kept"


def test_an_observer_sees_the_results_of_the_processes_before_it(run):
    assert run(TICKS, "python main.py 3; python main.py 9; python main.py 9", 5).results == [3, 2]


def test_a_script_that_swallows_the_stop_is_killed(run, monkeypatch):
    monkeypatch.setattr("gradgate._launch.family._UNWIND_SECONDS", 0.3)
    program = """
        import colorsys, time
        try:
            colorsys.tick()
        except:
            time.sleep(100)
    """
    assert run(program, most=1).was_stopped


def test_training_in_the_background_is_followed_and_a_daemon_is_ended(run, monkeypatch):
    monkeypatch.setattr("gradgate._launch.launcher._START_SECONDS", 2)
    program = """
        import colorsys, subprocess, time
        subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 100"], start_new_session=True)
        colorsys.tick(), time.sleep(2.5), colorsys.tick()
    """
    assert run(program, "python main.py &").results == [2]


def test_another_python_sees_its_own_sitecustomize_and_nothing_of_ours(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("own = True")
    program = """
        import sitecustomize, sys
        print(sitecustomize.own, sys.path, [name for name in sys.modules if name == "gradgate"])
    """
    with open("watched", "wb") as output:
        assert run(program, output=output).observers == 0
    assert (tmp_path / "watched").read_bytes() == subprocess.check_output(["python", "main.py"])


def test_a_python_without_gradgate_runs_on_and_is_named(run, capfd):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    outcome = run("import colorsys; print('ran')", "bare/bin/python main.py")
    assert (outcome.status, tuple(capfd.readouterr())) == (0, ("ran\n", ""))
    (unwatched,) = outcome.unwatched
    assert unwatched.endswith("bare/bin/python: ModuleNotFoundError: No module named 'gradgate'")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_all_and_keeps_the_results(run, number, monkeypatch):
    monkeypatch.setattr("gradgate._launch.launcher.is_in_foreground", lambda: False)
    program = f"""
        import colorsys, os, subprocess, time
        subprocess.Popen(["sleep", "100"], start_new_session=True)
        colorsys.tick()
        os.kill({os.getpid()}, {int(number)})
        time.sleep(100)
    """
    handler = signal.getsignal(number)
    outcome = run(program, "exec python main.py")
    assert (outcome.results, outcome.interrupted_by, outcome.status) == ([1], number, -number)
    assert signal.getsignal(number) is handler


def test_an_older_child_of_the_caller_is_left_alone(run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd="/") as older:
        run("")
        assert older.poll() is None
