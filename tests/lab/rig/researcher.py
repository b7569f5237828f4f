"""A researcher's commands and programs, for the tests of submitted jobs."""

import json
import time

from tests.lab.rig.machine import ALICE, LAB, ROOT, WORK, run, text_of, wait_for

RECORDS = LAB / (f"home/{ALICE}/.local/state" if ROOT else "state") / "gpuclaim/jobs"
# It takes two seconds to save when it is warned, and then ends well. Run `sys.argv[1]` finishes.
TRAINER = """
import os, signal, sys, time

def note(word):
    print(word, file=open("diary", "a"))

def save(*_):
    time.sleep(2)
    note("saved")
    sys.exit()

signal.signal(getattr(signal, os.environ.get("WARNING", "SIGTERM")), save)
note("run " + os.environ["GPUCLAIM_RUN"])
if os.environ["GPUCLAIM_RUN"] not in sys.argv[1:]:
    time.sleep(700)
print("the end")
"""
UNTIL_TOLD = "until [ -e go ]; do sleep 0.1; done"


def gpuclaim(*words, user=ALICE, **options):
    return run("gpuclaim", *words, user=user, check=False, **options)


def submitted(system, *arguments, **options):
    done = gpuclaim("submit", "--scheduler", system, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def listed(*options, **settings):
    """What `gpuclaim jobs` knows, by id."""
    done = gpuclaim("jobs", "--json", *options, cwd="/", **settings)
    assert done.returncode == 0, done.stderr
    return {job["id"]: job for job in json.loads(done.stdout)["jobs"]}


def comes_to(state, job):
    """The job's entry, once it is in that state."""
    return wait_for(lambda: (entry := listed()[job])["state"] == state and entry, explain=listed)


def trainer_behind_a_script(*arguments):
    """The script must not go on to its next step once the trainer has been stopped."""
    (WORK / "train.py").write_text(TRAINER)
    (WORK / "train.sh").write_text('python train.py "$@" | tee -a copy\necho trained >>diary\n')
    return ["bash", "train.sh", *arguments]


def diary():
    return text_of(WORK / "diary").splitlines()


def skip_slurms_delay(job):
    """Starts a job that has been requeued, which would wait for two minutes."""
    wait_for(lambda: run("squeue", "-hj", job, "-o%T %r").stdout == "PENDING BeginTime\n", 100)
    # slurmd takes a run that starts in the second of the last one's end for that one.
    ended = int(time.time())
    wait_for(lambda: int(time.time()) > ended + 1)
    run("scontrol", "update", f"JobId={job}", "StartTime=now")
