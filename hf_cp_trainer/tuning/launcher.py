"""Starting the command's ranks on this machine, and ending them together.

torch's launcher kills its ranks 30 s after a SIGTERM, which is too soon to finish a long step and save.
This one passes the signal on and waits. It also prints one rank's error, where each rank would print its own.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from typing import IO, Any, NoReturn

from torch.distributed import TCPStore

STOPPED = 128 + signal.SIGTERM  # the status of a run that SIGTERM has ended
_ERRORS = "HF_CP_TRAINER_ERRORS"  # the descriptor of the file in which the ranks report errors
_END = "\0"  # of a report


def is_launched() -> bool:
    """Whether this process is a rank, of this launcher or another."""
    return "WORLD_SIZE" in os.environ


def launch(words: Sequence[str], size: int, environment: Mapping[str, str], handover: Any) -> int:
    """Run `python WORDS` on `size` ranks, and return the status of the first that fails.

    Args:
        words: What follows the interpreter on each rank's command line.
        size: The number of ranks.
        environment: More variables for the ranks.
        handover: JSON values, which each rank gets from `join_launcher`.
    """
    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("a+"))
        waiting = stack.enter_context(ThreadPoolExecutor(size))
        shared = {"OMP_NUM_THREADS": "1", **os.environ, **environment, _ERRORS: str(errors.fileno())}
        shared |= {"MASTER_ADDR": "localhost", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        ranks: list[subprocess.Popen] = []
        for rank in map(str, range(size)):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            process = subprocess.Popen(
                [sys.executable, *words], env=own, stdin=subprocess.PIPE, pass_fds=[errors.fileno()], bufsize=0
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: _terminate(ranks)))
        line = json.dumps(handover).encode() + b"\n"
        for ended in as_completed([waiting.submit(_serve, process, line) for process in ranks]):
            if ended.result() not in (0, STOPPED):
                return _explain(ended.result(), ranks, errors)
        return max(process.returncode for process in ranks)


def _terminate(ranks: list[subprocess.Popen]) -> None:
    for process in ranks:
        process.terminate()


def _serve(process: subprocess.Popen, handover: bytes) -> int:
    """Send a rank its handover, and return its status. Its input stays open for as long as the launcher lives."""
    assert process.stdin is not None
    with suppress(BrokenPipeError), open(process.stdin.fileno(), "wb", closefd=False) as pipe:
        pipe.write(handover)
    return process.wait()


def _explain(status: int, ranks: list[subprocess.Popen], errors: IO[str]) -> int:
    """Print why the job has failed, and return its status. The other ranks' errors only follow from the first."""
    for rank, process in enumerate(ranks):
        if (code := process.poll() or 0) >= 0:
            continue
        if -code not in (signal.SIGTERM, signal.SIGINT):
            hint = " Is the host out of memory?" if -code == signal.SIGKILL else ""
            name = signal.Signals(-code).name
            print(f"hf-cp-trainer: Rank {rank} was ended by {name}.{hint} `--resume` goes on.", file=sys.stderr)
        return 128 - code
    errors.seek(0)
    if report := errors.read().partition(_END)[0]:
        print(report, file=sys.stderr)
    return status


def is_our_rank() -> bool:
    """Whether `launch` started this process."""
    return _ERRORS in os.environ


def join_launcher() -> Any:
    """Return the launcher's handover. From now on this rank ends when the launcher does, even if that is killed."""
    handover = json.loads(sys.stdin.readline() or sys.exit(1))

    def end_with_launcher() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_launcher, daemon=True).start()
    return handover


def fail_rank(report: str, status: int) -> NoReturn:
    """Hand an error to the launcher, and exit at once: a clean exit could wait for the other ranks."""
    sys.stdout.flush()
    try:
        os.write(int(os.environ[_ERRORS]), (report + _END).encode(errors="replace"))
    except OSError:  # its disk may be the full one
        print(report, file=sys.stderr, flush=True)
    os._exit(status)
