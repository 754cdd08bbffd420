"""Real processes and real signals."""

import importlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import submitit  # noqa: F401 - it resets logging on import, which inside a test would close the captured stderr
from problems import logistic_loss, logistic_rows

import jgprior as jg
from jgprior.runner import config
from jgprior.runner.config.schema import Run, Slurm
from jgprior.runner.execution import checking, cluster, devices, planning
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.execution.job import Job
from jgprior.runner.execution.stopping import Interrupted, Stop
from jgprior.runner.tasks import fit, learn

pytestmark = pytest.mark.long

LONG = """
data: {name: linear_simulator, n: 2000}
inference: {name: nuts, num_chains: 1, num_warmup: 100, num_samples: 15000}
run: {checkpoint_seconds: 0}
"""


def launch(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "jgprior", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,  # a stopped process is hung up on if its group loses its shell
        **options,
    )


def wait_until(condition, alive=lambda: True):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert alive(), "the process ended too soon"
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def steps_saved(folder="runs/c"):
    return max((int(np.load(path)["done"]) for path in Path(folder).glob("checkpoints/*.npz")), default=0)


@pytest.mark.optimised
def test_signals_and_kills_lose_nothing_and_a_second_command_is_refused(cli):
    Path("c.yaml").write_text(LONG)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL):
        before, process = steps_saved(), launch("run", "c.yaml")
        wait_until(lambda before=before: steps_saved() > before, lambda process=process: process.poll() is None)
        process.send_signal(signal.SIGSTOP)
        if number == signal.SIGTERM:
            assert "Another jgprior" in cli("run", "c.yaml", status=2).err
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        message = process.communicate()[1]
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), message
        assert "1 pending; 1 checkpoint" in cli("status", "runs/c").out
    saved = steps_saved()
    cli("run", "c.yaml")
    cli("run", "c.yaml", "--out", "unbroken")
    resumed, unbroken = jg.load_run("runs/c"), jg.load_run("unbroken")
    assert [record["resumed_at_step"] for record in resumed.records.values()] == [saved]
    np.testing.assert_array_equal(resumed.thetas()["weight"], unbroken.thetas()["weight"])
    assert not steps_saved()


@pytest.mark.parametrize(
    "settings",
    [
        {
            "inference": {"name": "map", "optimizer": "adam", "batch_size": 8, "max_steps": 400},
            "grid": {"lam": [0.5, 1]},
        },
        {"task": "learn", "data.test": 0, "learn": {"tilt_weight": 0, "num_steps": 100, "validation": 0}},
    ],
    ids=["vmapped training", "prior learning"],
)
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
def test_other_long_work_continues_with_the_unbroken_numbers(tmp_path, settings):
    trials = [
        trial.settings
        for trial in config.build({"name": "c", "data": {"name": "logistic_simulator", "n": 30}, **settings}).trials
    ]

    def attempt(stop):
        job = Job(tmp_path / "checkpoint.npz", 1e9, stop, lambda done, total: None)
        if trials[0].task == "fit":
            return [outcome.arrays["theta/weight"] for outcome in fit.run_together(trials, job, same_rows=True)], job
        learn.run(trials[0], job).save_prior(tmp_path / "prior.npz")
        return jg.priors.load(tmp_path / "prior.npz").loc["weight"], job

    unbroken, stop = attempt(Stop())[0], Stop()
    stop.requested = signal.SIGTERM
    with pytest.raises(Interrupted):
        attempt(stop)
    resumed, job = attempt(Stop())
    assert job.resumed_at > 0
    np.testing.assert_array_equal(resumed, unbroken)


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"prior": "l2", "select.strength": [0.1, 1, 10]}, "cross_validation"),
        ({"prior": "jensen_gap", "log_marginal": True, "annealing": {"num_runs": 2}}, "annealing"),
        ({"task": "certify", "certify": {"base_scale": 3, "num_steps": 50}}, "certif"),
    ],
    ids=["cross-validation", "annealing", "certificate"],
)
def test_searches_stop_inside_and_continue_with_the_unbroken_numbers(cli, monkeypatch, settings, part):
    Path("c.yaml").write_text(json.dumps({"data": {"name": "logistic_simulator", "n": 30}, **settings}))
    cli("run", "c.yaml", "--out=unbroken")
    save = Job._save

    def save_and_stop(job, state, done):
        save(job, state, done)
        job.stop.requested = signal.SIGTERM if part in job.checkpoint.name else None

    with monkeypatch.context() as patched:
        patched.setattr(Job, "_save", save_and_stop)
        cli("run", "c.yaml", "run.checkpoint_seconds=0", status=128 + signal.SIGTERM)
    cli("run", "c.yaml")
    (resumed,), (unbroken,) = (jg.load_run(path).records.values() for path in ("runs/c", "unbroken"))
    assert resumed["resumed_at_step"] > 0
    assert resumed["metrics"] == unbroken["metrics"]


def test_a_full_disk_leaves_the_folder_loadable(cli):
    Path("c.yaml").write_text(LONG)
    limited = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (50_000, 50_000))"
    limited += "; from jgprior.cli import main; main()"
    environment = {**os.environ, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "999"}
    ended = subprocess.run(
        [sys.executable, "-c", limited, "run", "c.yaml"], capture_output=True, text=True, env=environment, check=False
    )
    assert ended.returncode == 1
    assert "File too large" in ended.stderr
    assert jg.load_run("runs/c").results.status.tolist() == ["missing"]
    assert not list(Path("runs/c/checkpoints").iterdir())


@pytest.mark.optimised
def test_submitits_local_executor_runs_own_code_and_requeues_on_pre_emption(cli):
    Path("m.py").write_text(
        "import os, pathlib, jgprior as jg\n"
        "def model(num_features):\n"
        "    if 'FROM_SETUP' in os.environ: pathlib.Path('pid').write_text(str(os.getpid()))\n"
        "    return jg.models.LinearGaussian(num_features)\n"
    )
    Path("activate").write_text("export FROM_SETUP=1")
    Path("c.yaml").write_text(LONG + "model: m.py:model\nslurm: {executor: local, setup: [source ./activate]}")
    process = launch("run", "c.yaml")
    wait_until(steps_saved, lambda: process.poll() is None)
    os.kill(first := int(Path("pid").read_text()), signal.SIGUSR2)
    message = process.communicate(timeout=180)[1]
    assert process.returncode == 0, message
    assert int(Path("pid").read_text()) != first
    assert next(iter(jg.load_run("runs/c").records.values()))["resumed_at_step"] > 0


def test_the_local_executor_requeues_as_often_as_it_is_told(monkeypatch, tmp_path):
    """Each attempt runs out of time at once. The jobs import their class from a file."""
    (tmp_path / "hasty.py").write_text(
        "import signal\n"
        "class Job:\n"
        "    requeues = 0\n"
        "    def __call__(self):\n"
        "        print('attempt', flush=True)\n"
        "        signal.raise_signal(signal.SIGUSR2)\n"
        "    def checkpoint(self):\n"
        "        import submitit\n"
        "        self.requeues += 1\n"
        "        return submitit.helpers.DelayedSubmission(self)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    slurm = Slurm(executor="local", minutes=1, max_requeues=7, setup=[f"export PYTHONPATH={tmp_path}"])
    cluster._run_here(slurm, RunFolder(tmp_path), [importlib.import_module("hasty").Job()])
    assert sum(path.read_text().count("attempt\n") for path in tmp_path.glob("slurm/*log.out")) == 8


def test_beside_a_tpu_the_host_does_a_tables_work(cli, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    model = Path(__file__).parents[1] / "samples" / "dates_2"
    try:
        assert "intercept" in cli("summary", model / "model.npz").out
        assert "prediction" in cli("predict", model / "run", model / "table.csv").out
        cli("fit", model / "table.csv", "--target=y", "--out=fitted")
        assert jax.config.jax_default_device.platform == "cpu"
        assert "run.x64=false" in cli("run", "g_prior", status=2).err
    finally:
        jax.config.update("jax_default_device", None)


@pytest.mark.optimised
def test_the_check_of_a_machine_passes_here_and_can_fail(cli, monkeypatch):
    if jax.default_backend() == "cpu":
        printed = cli("check", status=2)
        assert "No accelerator was found" in printed.err and "agree" not in printed.err
    printed = cli("check", "--cpu")
    assert all(name in printed.out for name in checking.JOBS) and "All agree" in printed.err
    monkeypatch.setattr(checking, "JOBS", {"rounding": checking.Job(lambda: lambda: jax.numpy.ones(()) / 3, 1e-12)})
    assert "disagree with the CPU: rounding" in cli("check", "--cpu", status=1).err


def test_local_jobs_take_turns_on_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "16")
    slots = cluster._local_slots(Slurm(gpus=2))
    assert slots == ["export CUDA_VISIBLE_DEVICES=4,5", "export CUDA_VISIBLE_DEVICES=6,7"]
    assert cluster._local_slots(Slurm(cpus=8)) == ["export CUDA_VISIBLE_DEVICES=4,5,6,7,8"] * 2


def test_chunks_are_sized_from_the_devices_memory():
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 80 * 2**30})
    host = SimpleNamespace(platform="cpu", memory_stats=lambda: None)
    width = lambda run, device: planning.widths(run, 1000, 2**29, [device])[0]
    assert [width(Run(), card), width(Run(memory_gb=4), card), width(Run(), host)] == [80, 8, 4]


@pytest.mark.parametrize(
    ("run", "for_tables", "goes_to_host"),
    [(Run(device="cpu"), False, True), (Run(), True, True), (Run(), False, False)],
    ids=["asked for", "tables", "training"],
)
def test_the_host_can_be_chosen_after_an_accelerator_has_started(monkeypatch, run, for_tables, goes_to_host):
    settings = {}
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    devices.configure(run.model_copy(update={"compilation_cache": False}), for_tables=for_tables)
    assert settings.get("jax_default_device") == (jax.devices("cpu")[0] if goes_to_host else None)


def test_threads_keep_the_default_device():
    code = (
        "import jax\n"
        "from jgprior.grouped.structure.workers import threads\n"
        "with jax.default_device(jax.devices()[1]):\n"
        "    print(threads().submit(lambda: jax.numpy.ones(2).device.id).result())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=on_virtual_devices(2), text=True).strip() == "1"


@pytest.mark.parametrize(
    ("extra", "lines"),
    [
        ("", ["--gpus-per-node=1"]),
        (", gpu_type: h100, qos: high, constraint: nvlink", ["--gres=gpu:h100:1", "--qos=high", "--constraint=nvlink"]),
    ],
    ids=["any card", "one type"],
)
def test_the_array_that_sbatch_is_given(cli, monkeypatch, tmp_path, extra, lines):
    Path("c.yaml").write_text(
        "data: iris\ngrid: {seed: 0..4}\nrun: {device: gpu}\n"
        "slurm: {partition: long, account: lab, minutes: 90, setup: ['module load ${MODULE}'], trials_per_job: 2"
        f"{extra}}}"
    )
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\ncp "$1" submitted.sh\necho Submitted batch job 7\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert "Submitted 3 job(s)" in cli("run", "c.yaml").err
    for line in (
        "--array=0-2",
        "--partition=long",
        "--account=lab",
        *lines,
        "--time=90",
        "--signal=USR2",
        "module load ${MODULE}",
    ):
        assert line in Path("submitted.sh").read_text()


SHARDED = """
import json, sys, jax, numpy as np
if sys.argv[1:]:
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
    )
import jgprior as jg
from problems import logistic_loss, logistic_rows
rows, thetas = logistic_rows(0, 64), np.linspace(-2, 2, 32, dtype="f").reshape(16, 2)
gap = jg.JensenGap(logistic_loss, jg.shard(rows), 0.5)
value, gradient = jax.jit(lambda gap, theta: jax.value_and_grad(gap)(theta))(gap, thetas[3])
posterior = jg.Posterior(logistic_loss, jg.priors.Tilted(jg.priors.Normal(0.0, 1.0), gap, 64), jg.shard(rows))
found = {"devices": len(gap.reference[0].sharding.device_set), "gap": [value.item(), *gradient.tolist()]}
found["map"] = jg.fit_map(posterior, thetas[0]).theta.tolist()
if not sys.argv[1:]:
    values = jg.map_samples(jg.JensenGap(logistic_loss, rows, 0.5), jg.shard(thetas), chunk_size=8)
    plain = jg.Posterior(logistic_loss, jg.priors.Normal(0.0, 1.0), rows)
    chains = jg.sample_nuts(jax.random.key(0), plain, thetas[0], devices=jax.devices()).diagnostics.chains
    found |= {"samples": values.tolist(), "mean": chains.mean((0, 1)).tolist()}
    found["spread"] = [len(each.sharding.device_set) * (not each.is_fully_replicated) for each in (values, chains)]
print("\\n" + json.dumps(found))
"""


def on_virtual_devices(count):
    return {
        **os.environ,
        "JAX_NUM_CPU_DEVICES": str(count),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }


@pytest.mark.parametrize("hosts", [1, 2])
def test_sharded_code_gives_one_devices_numbers(hosts, key):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", SHARDED, *([address, str(host)] if hosts > 1 else [])] for host in range(hosts)]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=on_virtual_devices(4 // hosts))
        for command in commands
    ]
    try:
        printed = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    rows, thetas, prior = logistic_rows(0, 64), np.linspace(-2, 2, 32).reshape(16, 2), jg.priors.Normal(0.0, 1.0)
    gap = jg.JensenGap(logistic_loss, rows, 0.5)
    mode = jg.fit_map(jg.Posterior(logistic_loss, jg.priors.Tilted(prior, gap, 64), rows), thetas[0]).theta
    for found in (json.loads(text.splitlines()[-1]) for text in printed):
        assert found["devices"] == 4
        np.testing.assert_allclose(found["gap"], [gap(thetas[3]), *jax.grad(gap)(thetas[3])], rtol=1e-5)
        np.testing.assert_allclose(found["map"], mode, atol=1e-3)
    if hosts == 1:
        assert found["spread"] == [4, 4]
        np.testing.assert_allclose(found["samples"], jax.vmap(gap)(thetas), rtol=1e-5)
        np.testing.assert_allclose(
            found["mean"], jg.fit_vi(key, jg.Posterior(logistic_loss, prior, rows), thetas[0]).theta, atol=0.04
        )


def test_trials_spread_over_devices_give_the_same_results(cli):
    Path("c.yaml").write_text("data: {name: breast_cancer, n: 40}\nprior: l2\ngrid: {seed: 0..5}")
    process = launch("run", "c.yaml", "--out", "spread", env=on_virtual_devices(4))
    cli("run", "c.yaml")
    assert "[6/6]" in process.communicate()[1]
    assert jg.load_run("spread").folder.manifest["device"] == "4 × cpu"
    np.testing.assert_allclose(
        jg.load_run("spread").results.test_loss, jg.load_run("runs/c").results.test_loss, rtol=1e-5
    )


RELEASING = """
import pathlib, jax, numpy as np
from jgprior.runner.execution import devices
mappings = lambda: pathlib.Path("/proc/self/maps").read_bytes().count(b"\\n")
function = jax.jit(lambda x: jax.numpy.sin(x).cumsum())
function(np.ones(20))
before = mappings()
for size in range(1, 20):
    function(np.ones(size))
grown = mappings()
pathlib.Path.read_text = lambda path: str(grown)
devices.release_compiled_programs()
print(before, grown, mappings())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_compiled_programs_are_released_near_the_limit_on_mappings():
    """In a process of its own, or later tests would compile everything again."""
    before, grown, released = map(int, subprocess.check_output([sys.executable, "-c", RELEASING]).split())
    assert released < (before + grown) / 2 < grown
