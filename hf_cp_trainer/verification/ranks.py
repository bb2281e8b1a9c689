"""Running a function on ranks of this machine."""

import datetime
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hf_cp_trainer.compat.gloo import gloo_with_one_worker
from hf_cp_trainer.errors import summarize

T = TypeVar("T")


class RankError(RuntimeError):
    """A rank raised, died or hung. The message holds its traceback or else each rank's log, and `summary` one line."""

    def __init__(self, summary: str, details: str = "", logs: str = "") -> None:
        super().__init__(f"{summary}\n{details}{logs}")
        self.summary, self.details = summary, details


def run_ranks(
    size: int, function: Callable[[], T], timeout: float, start_method: str = "fork", gpu: bool = False
) -> list[T]:
    """Return each rank's result. A single process gets no process group, like one that has no launcher.

    With `gpu` they use NCCL. They get a GPU each, or if there are too few, all share the first.
    """
    context: Any = multiprocessing.get_context(start_method)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_main, args=(function, rank, size, folder, timeout, gpu)) for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + timeout
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                if any(process.exitcode for process in ranks) or not wait(running, deadline - time.monotonic()):
                    break
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.terminate()  # it writes where its threads are
                    process.join(1)
                    process.kill()
                    process.join()
        if errors := sorted(Path(folder).glob("*.error"), key=lambda file: file.stat().st_mtime_ns):
            raise RankError(*errors[0].read_text().split("\n", 1))
        if any(code != 0 for code in codes):
            logs = "".join(f"\n--- {log.name}\n{_last_words(log)}" for log in sorted(Path(folder).glob("*.log")))
            raise RankError(
                f"The ranks died, or did not finish in {timeout:.0f} s. Their exit codes: {codes}", logs=logs
            )
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(size)]


def _last_words(log: Path) -> str:
    """The end of a rank's log, without the long list of modules that faulthandler closes it with."""
    return log.read_text(errors="replace").partition("Extension modules:")[0][-4000:]


def _main(function: Callable[[], Any], rank: int, size: int, folder: str, timeout: float, gpu: bool) -> None:
    gc.freeze()  # or each collection would copy all the memory shared with the parent
    log = os.open(Path(folder, f"{rank}.log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 2)  # what native code says as it aborts
    faulthandler.enable(log)
    faulthandler.register(signal.SIGTERM, log, chain=True)
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", **{} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    shares = gpu and (size == 1 or torch.cuda.device_count() < size)
    if shares:  # NCCL accepts ranks on one card if each poses as a host of its own
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    one_worker = gloo_with_one_worker()
    one_worker.__enter__()  # for the rest of this process
    try:
        if size > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
            os.environ.update(LOCAL_RANK="0" if shares else str(rank), MASTER_ADDR="127.0.0.1")
            limit = datetime.timedelta(seconds=timeout)
            dist.init_process_group("nccl" if gpu else "gloo", f"file://{folder}/store", limit, size, rank)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function()))
        if size > 1:
            dist.barrier(device_ids=[0 if shares else rank] if gpu else None)
    except BaseException as error:
        Path(folder, f"{rank}.error").write_text(f"{summarize(error)}\nOn rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)  # gloo's threads can stall an ordinary exit
