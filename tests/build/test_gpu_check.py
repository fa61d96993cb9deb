"""How tools/gpu_check.py runs its steps, on stand-in commands."""

import contextlib
import fcntl
import json
import signal
import subprocess
import sys
import time

import pytest

from tools import gpu_check
from tools.gpu_check import Step, python, run_stage
from tools.jobs import Job

# A job whose child holds a lock for as long as it lives.
HOLDS_A_LOCK = """
import fcntl, os, sys, time
file = open(sys.argv[1], "w")
fcntl.flock(file, fcntl.LOCK_EX)
print("locked")
if os.fork() == 0 or sys.argv[2] == "hangs":
    time.sleep(60)
"""


def outcomes(folder):
    jobs = json.loads((folder / "results.json").read_text())["jobs"]
    return {name: each["outcome"] for name, each in jobs.items()}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_free(lock):
    with open(lock) as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def test_a_failure_keeps_its_whole_log_and_stops_nothing_else(tmp_path, capsys):
    noisy = "print('the cause', *range(500), sep='\\n'); raise SystemExit(3)"
    first = [python("noisy", "-c", noisy), Job("absent", [str(tmp_path / "absent")])]
    assert not run_stage([Step(first), Step([python("later", "-c", "")])], tmp_path, 60)
    found = outcomes(tmp_path)
    assert (found["noisy"], found["later"]) == ("FAILED with status 3", "passed")
    assert found["absent"].startswith("FAILED to start")
    assert len((tmp_path / "noisy.log").read_text().splitlines()) == 501
    assert "the cause" in capsys.readouterr().out


@pytest.mark.parametrize(("status", "later"), [(0, "passed"), (1, "NOT RUN")])
def test_the_steps_after_a_build_need_it(tmp_path, status, later):
    build = Step([python("build", "-c", f"exit({status})")], is_needed=True)
    assert run_stage([build, Step([python("later", "-c", "")])], tmp_path, 60) == (status == 0)
    assert outcomes(tmp_path)["later"] == later


def test_a_sanitizer_that_does_not_know_the_card_is_no_pass(tmp_path):
    assert not run_stage([Step([python("a", "-c", "print('Device not supported')")])], tmp_path, 60)
    assert outcomes(tmp_path)["a"].startswith("NOT RUN")


@pytest.mark.parametrize(("how", "outcome"), [("hangs", "FAILED to end"), ("ends", "passed")])
def test_a_job_leaves_no_child_and_the_next_step_its_share_of_the_time(tmp_path, how, outcome):
    job = python("job", "-c", HOLDS_A_LOCK, str(tmp_path / "lock"), how)
    run_stage([Step([job], share=0.05), Step([python("later", "-c", "")])], tmp_path, 60)
    assert outcomes(tmp_path) == {"job": outcome, "later": "passed"}
    assert (tmp_path / "job.log").read_text() == "locked\n"
    wait_until(lambda: is_free(tmp_path / "lock"))


def test_a_check_that_is_terminated_ends_its_jobs(tmp_path):
    lock, log = tmp_path / "lock", tmp_path / "tests/job.log"
    program = f"""
from tools.gpu_check import *
Stages.build = lambda _: []
Stages.tests = lambda _: [Step([python("job", "-c", {HOLDS_A_LOCK!r}, {str(lock)!r}, "hangs")])]
main()
"""
    command = [sys.executable, "-c", program, "tests", "--out", tmp_path]
    with subprocess.Popen(command, cwd=gpu_check.ROOT) as check:
        wait_until(lambda: log.exists() and log.read_text())
        check.terminate()
    assert check.returncode == 128 + signal.SIGTERM
    wait_until(lambda: is_free(lock))
    assert outcomes(log.parent) == {"job": "NOT RUN"}


def test_a_shard_stops_at_its_first_failure(tmp_path):
    (tests := tmp_path / "test_two.py").write_text("def test_a(): 1 / 0\ndef test_b(): pass\n")
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device'); parser.addoption('--shard')"
    )
    (step,) = gpu_check.Stages(rehearse=False, shards=1, sample=1).tests()
    shard = step.jobs[0]._replace(command=[*step.jobs[0].command, str(tests)])
    assert not run_stage([Step([shard])], tmp_path, 120)
    log = (tmp_path / "shard-0.log").read_text()
    assert "ZeroDivisionError" in log and "test_b" not in log
