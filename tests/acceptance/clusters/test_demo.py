"""Runs `slicewise demo` and `slicewise local` as commands. Each test starts a cluster of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.paths import SCRIPTS
from tests.support.waiting import until


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd().startswith(str(folder)):
                found.append(process)
    return found


@contextmanager
def demo(folder):
    command = [SCRIPTS / "slicewise", "demo", f"--dir={folder}"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, process_group=0) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_demo_tells_its_whole_story_and_leaves_nothing(tmp_path):
    with demo(tmp_path) as process:
        story = process.stdout.read()
        assert process.wait() == 0, story
    for line in (
        "POSITIVE",
        "3 replicas",
        "1 replica",
        "It answered none of the users'",
        "sentiment  Ready  Paused: awaiting approval",
        "Request ",
        "On replay, agreement",
        "Promoted",
        "Ready on 4g",
        "All 200 answers came from the right model",
    ):
        assert f"ok {line}" in story
    assert "serves all traffic." in story
    assert (processes_in(tmp_path), list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_demo_leaves_no_process(tmp_path, stop, code):
    with demo(tmp_path) as process:
        assert any("Installing the Helm chart" in line for line in process.stdout)
        until(lambda: any(each.name() == "prometheus" for each in processes_in(tmp_path)))
        os.killpg(process.pid, stop)
        assert process.wait() == code
    until(lambda: not processes_in(tmp_path), seconds=30)


def test_local_up_gives_a_cluster_on_loopback_and_local_down_takes_it_away(tmp_path):
    def slicewise(*arguments):
        return subprocess.check_output([SCRIPTS / "slicewise", "local", *arguments, f"--dir={tmp_path}"], text=True)

    try:
        advice = slicewise("up")
        export = next(line for line in advice.splitlines() if "export" in line)
        releases = subprocess.check_output(["sh", "-c", f"{export}; kubectl get infsvc && helm list -Aq"], text=True)
        assert releases.split() == ["slicewise"]
        sockets = [each for process in processes_in(tmp_path) for each in process.net_connections()]
        assert {each.laddr.ip.partition(".")[0] for each in sockets if each.status == "LISTEN"} == {"127"}
    finally:
        assert slicewise("down") == "The cluster is down.\n"
    assert (processes_in(tmp_path), list(tmp_path.iterdir())) == ([], [])
