"""A sweep as a SLURM job array."""

import importlib.util
import io
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NoReturn

from jgprior.errors import InputError
from jgprior.runner.config.building import Config
from jgprior.runner.config.schema import Slurm
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.execution.queue import job_states, record_jobs
from jgprior.runner.execution.stopping import Interrupted, Stop
from jgprior.runner.execution.worker import execute, prepare, shard_trials
from jgprior.runner.report.console import say
from jgprior.runner.report.page import write_report
from jgprior.runner.report.results import load_run, write_results

_WARNING_SECONDS = 120
_GRACE_SECONDS = 20


class ShardJob:
    """What each job runs. It carries only paths, so the job reads the config, and the user's code, from disk."""

    requeues = 0

    def __init__(self, folder: Path, shard: tuple[int, int], working_directory: Path) -> None:
        self.folder, self.shard, self.working_directory = folder, shard, working_directory

    def __call__(self) -> int:
        os.chdir(self.working_directory)
        sys.path.append(str(self.working_directory))
        folder, ended = RunFolder(self.folder), Future[list[Any]]()
        config = folder.config
        _check_cores(config.study.slurm or Slurm())

        def work() -> None:
            try:
                ended.set_result(execute(config, folder, self.shard, stop))
            except BaseException as error:
                ended.set_exception(error)

        # Python answers signals only in the main thread, and not during a compiled call. So the work has its own.
        with Stop(extra=[signal.SIGUSR2]) as stop:
            threading.Thread(target=work, daemon=True).start()
            while not (stop.requested or ended.done()):
                wait([ended], 0.2)
            wait([ended], _warning_seconds(config.study.slurm or Slurm()) / 3)
        if not ended.done() or isinstance(ended.exception(), Interrupted):
            _leave(signal.SIGUSR2 in stop.seen)
        failed = ended.result()
        with folder.lock():
            loaded = load_run(folder.path)
            write_results(loaded)
            if len(loaded.records) == len(config.trials):
                write_report(loaded, exports=False)
        if failed:
            raise RuntimeError(f"{len(failed)} trial(s) failed; see `jgprior status {self.folder}`.")
        return 0

    def checkpoint(self) -> Any:
        import submitit

        self.requeues += 1
        return submitit.helpers.DelayedSubmission(self)


def _check_cores(slurm: Slurm) -> None:
    if hasattr(os, "sched_getaffinity") and (count := len(os.sched_getaffinity(0))) < slurm.cpus:
        say(f"Warning: this job asked for {slurm.cpus} cores, but may use only {count}. Lower slurm.cpus.", "yellow")


def _check_tools(slurm: Slurm) -> None:
    if importlib.util.find_spec("submitit") is None:
        raise InputError("A `slurm:` block needs submitit. Run: pip install submitit")
    if slurm.executor == "slurm" and shutil.which("sbatch") is None:
        raise InputError("There is no sbatch here. Submit from the cluster, or set slurm.executor=local or slurm=null.")


def _warning_seconds(slurm: Slurm) -> int:
    return min(_WARNING_SECONDS, 15 * slurm.minutes)


def _leave(requeue: bool) -> NoReturn:
    """SIGUSR2 makes submitit requeue the job. A cancelled one gets SIGTERM alone, and must end."""
    status: Any = 1
    try:
        if requeue:
            signal.raise_signal(signal.SIGUSR2)
        time.sleep(_GRACE_SECONDS)  # on pre-emption, SIGUSR2 can follow SIGTERM
    except SystemExit as leaving:
        status = leaving.code
    except Exception as error:  # such as having timed out too often
        say(str(error), "red")
    sys.stdout.flush()
    os._exit(status)  # a compiled call may still be running, which an ordinary exit would wait for


def _local_slots(slurm: Slurm) -> list[str]:
    """For each job that fits this machine at one time, the shell line that shows it its GPUs."""
    from jgprior._core.hardware import count_cores

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    show = lambda ids: f"export CUDA_VISIBLE_DEVICES={shlex.quote(ids)}"
    most = max(1, count_cores() // slurm.cpus)
    if not slurm.gpus:  # submitit would hide them all
        return ["unset CUDA_VISIBLE_DEVICES" if visible is None else show(visible)] * most
    count = max(len(list(Path("/dev").glob("nvidia[0-9]*"))), slurm.gpus)
    ids = [str(index) for index in range(count)] if visible is None else visible.replace(",", " ").split()
    if len(ids) < slurm.gpus:
        raise InputError(f"Each job needs {slurm.gpus} GPU(s), but CUDA_VISIBLE_DEVICES shows {len(ids)}.")
    return [show(",".join(ids[i : i + slurm.gpus])) for i in range(0, len(ids) - slurm.gpus + 1, slurm.gpus)][:most]


def _start_here(slurm: Slurm, folder: RunFolder, shard: ShardJob, slot: str) -> Any:
    """submitit would give the setup to /bin/sh. As under sbatch, it goes to bash, before each attempt."""
    import submitit

    script = " &&\n".join([slot, *slurm.setup, 'exec "$@"'])
    executor = submitit.LocalExecutor(
        folder.path.resolve() / "slurm",
        max_num_timeout=slurm.max_requeues - shard.requeues,
        python=shlex.join(["bash", "-c", script, "bash", sys.executable]),
    )
    executor.update_parameters(timeout_min=slurm.minutes, signal_delay_s=_warning_seconds(slurm))
    return executor.submit(shard)


def _dropped(job: Any, shard: ShardJob, slurm: Slurm) -> list[ShardJob]:
    """The shard again, if it asked to be requeued and was not: submitit's local controller gives up after six."""
    if job.paths.result_pickle.exists():
        return []
    latest = job.submission().function
    return [latest] if shard.requeues < latest.requeues <= slurm.max_requeues else []


def _run_here(slurm: Slurm, folder: RunFolder, shards: list[ShardJob]) -> None:
    free, running = _local_slots(slurm), dict[Any, tuple[ShardJob, str]]()
    while shards or running:
        for job in [job for job in running if job.done()]:
            shard, slot = running.pop(job)
            free.append(slot)
            shards += _dropped(job, shard, slurm)
        if shards and free:
            shard, slot = shards.pop(0), free.pop()
            running[_start_here(slurm, folder, shard, slot)] = shard, slot
        else:
            time.sleep(0.2)


def _make_executor(slurm: Slurm, folder: RunFolder, name: str) -> Any:
    import submitit

    executor = submitit.SlurmExecutor(folder.path.resolve() / "slurm", max_num_timeout=slurm.max_requeues)
    options = {
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "gpus_per_node": None if slurm.gpu_type else slurm.gpus or None,
        "gres": slurm.gpu_type and f"gpu:{slurm.gpu_type}:{slurm.gpus}",
        "mem": slurm.memory_gb and f"{round(1024 * slurm.memory_gb)}M",
        "setup": slurm.setup or None,
    }
    executor.update_parameters(
        job_name=re.sub(r"[^\w.-]", "_", name),
        time=slurm.minutes,
        cpus_per_task=slurm.cpus,
        srun_args=[f"--cpus-per-task={slurm.cpus}"],  # from SLURM 22.05, srun may not inherit it
        signal_delay_s=_warning_seconds(slurm),
        **{key: value for key, value in options.items() if value is not None},
    )
    return executor


def submit(config: Config, slurm: Slurm, folder: RunFolder) -> bool:
    """Check the config here, on the CPU, then start the shards that have unfinished trials. Is SLURM at work?"""
    _check_tools(slurm)
    import submitit

    if config.study.run.device == "gpu" or slurm.gpu_type:
        slurm = slurm.model_copy(update={"gpus": max(slurm.gpus, 1)})
    prepare(config, folder, check_only=True)
    count, known = -(-len(config.trials) // slurm.trials_per_job), job_states(folder)
    unfinished = {
        index: ids
        for index in range(count)
        if (ids := [trial.id for trial in shard_trials(config, (index, count)) if not folder.is_done(trial.id)])
    }
    waiting = {index: ids for index, ids in unfinished.items() if not all(known.get(id_, ("", None))[1] for id_ in ids)}
    shards = [ShardJob(folder.path.resolve(), (index, count), Path.cwd()) for index in waiting]
    if slurm.executor == "local":
        _run_here(slurm, folder, shards)
    if slurm.executor == "local" or not unfinished:
        return False
    try:
        executor = _make_executor(slurm, folder, config.study.name)
        with redirect_stderr(io.StringIO()), executor.batch():
            jobs = [executor.submit(shard) for shard in shards]
    except submitit.core.utils.FailedJobError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"SLURM refused the jobs ({reason}). Change the `slurm:` block, and run again.") from None
    record_jobs(folder, {id_: job.job_id for job, ids in zip(jobs, waiting.values(), strict=True) for id_ in ids})
    queued = f", and {len(unfinished) - len(jobs)} were in the queue already" if len(jobs) < len(unfinished) else ""
    say(
        f"Submitted {len(jobs)} job(s){queued}. Follow them with `jgprior status {folder.path}`; their logs are in "
        f"{folder.path / 'slurm'}. The last to finish writes the report."
    )
    return True
