"""Against a real SLURM of one node, which the fixture starts on the loopback address."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import submitit  # noqa: F401 - it resets logging on import, which inside a test would close the captured stderr

import jgprior as jg

pytestmark = [pytest.mark.long, pytest.mark.optimised]

LONG = """
data: {name: linear_simulator, n: 2000}
inference: {name: nuts, num_chains: 1, num_warmup: 100, num_samples: 30000}
run: {checkpoint_seconds: 0}
"""
# The first attempt never gets past building the model, as if inside one long compiled call.
STUCK = """
import os, pathlib, time, jgprior as jg
def model(num_features):
    if "SLURM_JOB_ID" in os.environ and not pathlib.Path("started").exists():
        pathlib.Path("started").touch()
        time.sleep(1000)
    return jg.models.LinearGaussian(num_features)
"""


def slurm_says(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, [path.read_text() for path in Path().glob("runs/*/slurm/*log.*")]
        time.sleep(0.5)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def slurm(monkeypatch):
    if not (all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))) and os.geteuid() == 0):
        (pytest.fail if os.environ.get("JGPRIOR_REQUIRE_TOOLS") else pytest.skip)(
            "needs root, and Debian's slurmctld, slurmd, slurm-client and munge"
        )
    with contextlib.ExitStack() as stack:
        # A short path, because a socket's is limited.
        folder, host = Path(stack.enter_context(tempfile.TemporaryDirectory())), socket.gethostname().split(".")[0]
        folder.chmod(0o755)
        settings = {
            "ClusterName": "jgprior",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmdPort": free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "AuthInfo": f"socket={folder}/socket,cred_expire=10",  # a requeued job waits until its credential expires
            "SlurmUser": "root",
            "StateSaveLocation": folder,
            "SlurmdSpoolDir": folder,
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "node.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/affinity",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "SlurmctldParameters": "preempt_send_user_signal",
            "MpiDefault": "none",
            "SchedulerParameters": "sched_interval=2,batch_sched_delay=0",
            "SlurmdParameters": "config_overrides",
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000",
            "PartitionName": "all Nodes=ALL Default=YES State=UP\nPartitionName=urgent Nodes=ALL PriorityTier=2",
        }
        (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(*command):
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        subprocess.run(["mungekey", "--create", f"--keyfile={folder}/key"], check=True)
        files = (
            f"--{name}={folder}/{name.removesuffix('-file')}"
            for name in ("socket", "key-file", "pid-file", "seed-file")
        )
        start("munged", "--foreground", "--force", *files)
        wait_until((folder / "socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: slurm_says("sinfo", "-h", "-o%t") == "idle", 60)
        yield lambda: wait_until(lambda: not slurm_says("squeue", "-h"))
        slurm_says("scancel", "--user=root")
        wait_until(lambda: not slurm_says("squeue", "-h"))


def test_an_array_is_refused_cancelled_and_resumed_and_leaves_its_report(cli, slurm):
    Path("m.py").write_text(STUCK)
    Path("c.yaml").write_text(
        "data: {name: linear_simulator, n: 20}\nmodel: m.py:model\ngrid: {seed: 0..1}\n"
        "slurm: {minutes: 1, trials_per_job: 1}"
    )
    for override, reason in (("slurm.partition=none", "partition"), ("run.device=gpu", "gres")):
        message = cli("run", "c.yaml", override, "--out=refused", status=2).err
        assert reason in message.lower()
        assert "Traceback" not in message
    assert "Submitted 2 job(s)" in cli("run", "c.yaml").err
    wait_until(Path("started").exists)
    assert "1 running, 1 queued" in cli("status", "runs/c").out
    assert "Submitted 0 job(s), and 2 were in the queue" in cli("run", "c.yaml").err
    slurm_says("scancel", "--user=root")
    slurm()
    assert "2 stopped" in cli("status", "runs/c").out
    cli("run", "c.yaml", "slurm.minutes=10")
    slurm()
    assert len(Path("runs/c/results.csv").read_text().splitlines()) == 3
    assert jg.load_run("runs/c").results.status.tolist() == ["done", "done"]
    assert Path("runs/c/report.html").exists()


def test_a_job_that_reaches_no_safe_point_is_requeued_at_its_time_limit(cli, slurm):
    Path("m.py").write_text(STUCK)
    Path("c.yaml").write_text("data: {name: linear_simulator, n: 20}\nmodel: m.py:model\nslurm: {minutes: 1}")
    cli("run", "c.yaml")
    slurm()
    assert "Requeued job" in "".join(path.read_text() for path in Path("runs/c/slurm").glob("*log.out"))
    assert jg.load_run("runs/c").results.status.tolist() == ["done"]


def test_a_job_gets_its_cores_and_resumes_after_pre_emption(cli, slurm):
    Path("m.py").write_text(
        "import os, jgprior as jg\n"
        "def model(num_features):\n"
        "    if 'SLURM_JOB_ID' in os.environ:\n"
        "        print(len(os.sched_getaffinity(0)), os.environ['SLURM_CPUS_PER_TASK'], file=open('cores', 'a'))\n"
        "    return jg.models.LinearGaussian(num_features)\n"
    )
    Path("c.yaml").write_text(LONG + "model: m.py:model\nslurm: {minutes: 30, max_requeues: 0}")
    cli("run", "c.yaml")
    wait_until(lambda: any(Path("runs/c/checkpoints").glob("*.npz")))
    slurm_says("sbatch", "--partition=urgent", "--cpus-per-task=2", "--wrap=touch urgent")
    slurm()
    (record,) = jg.load_run("runs/c").records.values()
    assert Path("urgent").exists() and record["resumed_at_step"] > 0
    assert set(Path("cores").read_text().splitlines()) == {"2 2"}
