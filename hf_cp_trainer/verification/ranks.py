"""Running a function on several ranks of this machine, without a launcher.

The ranks share a temporary folder. They find each other through a file in it, and each leaves its log there, and then
its result or its error.
"""

import datetime
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from hf_cp_trainer.compat.gloo import gloo_with_one_worker
from hf_cp_trainer.errors import summarize

T = TypeVar("T")


class RankError(RuntimeError):
    """A rank raised, died or hung. The message has all three arguments.

    Args:
        summary: One line.
        details: The traceback, if a rank raised.
        logs: The end of each rank's log, if none did.
    """

    def __init__(self, summary: str, details: str = "", logs: str = "") -> None:
        super().__init__(f"{summary}\n{details}{logs}")
        self.summary = summary
        self.details = details


def run_ranks(
    size: int, function: Callable[[], T], timeout: float, start_method: str = "fork", gpu: bool = False
) -> list[T]:
    """Run a function in new processes, and return each rank's result. Raise `RankError` if one fails.

    Args:
        size: The number of ranks. A single process gets no process group, like one that has no launcher.
        function: Its result must be picklable.
        timeout: The seconds after which the ranks are stopped.
        start_method: That of `multiprocessing`.
        gpu: Whether the ranks use NCCL. They get a GPU each, or if there are too few, all share the first.
    """
    context: Any = multiprocessing.get_context(start_method)
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        processes = [
            context.Process(target=_run_rank, args=(function, rank, size, folder, timeout, gpu)) for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            _wait_for_end_or_failure(processes, timeout)
            exit_codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                _stop(process)

        if error_files := list(folder.glob("*.error")):
            first_error = min(error_files, key=lambda file: file.stat().st_mtime_ns)  # it may have caused the others
            summary, details = first_error.read_text().split("\n", 1)
            raise RankError(summary, details)
        if any(code != 0 for code in exit_codes):
            logs = "".join(f"\n--- {log.name}\n{_read_log_tail(log)}" for log in sorted(folder.glob("*.log")))
            summary = f"The ranks died, or did not finish in {timeout:.0f} s. Their exit codes: {exit_codes}"
            raise RankError(summary, logs=logs)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]


def _wait_for_end_or_failure(processes: list[BaseProcess], timeout: float) -> None:
    """Return once all the processes have ended, one has failed, or the time is up."""
    deadline = time.monotonic() + timeout
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if any(process.exitcode for process in processes):
            return
        if not wait(running, deadline - time.monotonic()):
            return


def _stop(process: BaseProcess) -> None:
    """End a process if it still runs. It first gets a second in which to log where its threads are."""
    if process.is_alive():
        process.terminate()
        process.join(1)
        process.kill()
        process.join()


def _read_log_tail(log: Path) -> str:
    """Return the end of a rank's log, without the long list of modules with which faulthandler closes it."""
    return log.read_text(errors="replace").partition("Extension modules:")[0][-4000:]


def _run_rank(
    function: Callable[[], object], rank: int, size: int, folder: Path, timeout: float, gpu: bool
) -> NoReturn:
    """Set this process up as a rank, run the function, and write its result or its error."""
    gc.freeze()  # or each collection would copy all the memory shared with the parent
    _log_crashes_to(folder / f"{rank}.log")
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which `os._exit` would leak
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    local_rank = _choose_device(rank, size, gpu)
    one_worker = gloo_with_one_worker()
    one_worker.__enter__()  # for the rest of this process
    try:
        if size > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
            os.environ.update(LOCAL_RANK=str(local_rank), MASTER_ADDR="127.0.0.1")
            dist.init_process_group(
                backend="nccl" if gpu else "gloo",
                init_method=f"file://{folder}/store",
                timeout=datetime.timedelta(seconds=timeout),
                world_size=size,
                rank=rank,
            )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function()))
        if size > 1:
            dist.barrier(device_ids=[local_rank] if gpu else None)
    except BaseException as error:
        (folder / f"{rank}.error").write_text(f"{summarize(error)}\nOn rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)  # gloo's threads can stall an ordinary exit


def _log_crashes_to(path: Path) -> None:
    """Send to a file what native code says as it aborts, and the threads' stacks on a crash or a SIGTERM."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGTERM, log, chain=True)


def _choose_device(rank: int, size: int, gpu: bool) -> int:
    """Set which GPUs this process sees, and return its local rank."""
    if not gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return rank
    if size > 1 and torch.cuda.device_count() >= size:
        return rank
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # NCCL accepts several ranks on one GPU if each poses as a host of its own.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return 0
