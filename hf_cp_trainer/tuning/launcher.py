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

STOPPED = 128 + signal.SIGTERM  # the exit status of a run that SIGTERM has ended
_ERROR_FILE = "HF_CP_TRAINER_ERRORS"  # the variable with the descriptor of the file in which ranks report errors
_END_OF_REPORT = "\0"


# In the launcher


def launch(arguments: Sequence[str], num_ranks: int, environment: Mapping[str, str], payload: object) -> int:
    """Run `python ARGUMENTS` on each rank, and return the exit status of the first that fails.

    Args:
        arguments: What follows the interpreter on each rank's command line.
        num_ranks: The number of ranks.
        environment: More variables for the ranks.
        payload: A JSON value, which each rank gets from `join_launcher`.
    """
    from torch.distributed import TCPStore  # here, since the command line reports its errors before it needs torch

    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    with ExitStack() as stack:
        error_file = stack.enter_context(tempfile.TemporaryFile("a+"))
        threads = stack.enter_context(ThreadPoolExecutor(num_ranks))
        job_environment = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            **environment,
            _ERROR_FILE: str(error_file.fileno()),
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",  # the ranks join our store, and start none
            "WORLD_SIZE": str(num_ranks),
            "LOCAL_WORLD_SIZE": str(num_ranks),
        }
        processes: list[subprocess.Popen] = []
        for rank in range(num_ranks):
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env=job_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                pass_fds=[error_file.fileno()],
                bufsize=0,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def forward_sigterm(*_: object) -> None:
            for process in processes:
                process.terminate()

        previous_handler = signal.signal(signal.SIGTERM, forward_sigterm)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)

        line = json.dumps(payload).encode() + b"\n"
        for ended in as_completed([threads.submit(_send_and_wait, process, line) for process in processes]):
            if ended.result() not in (0, STOPPED):
                return _report_failure(ended.result(), processes, error_file)
        return max(process.returncode for process in processes)


def _send_and_wait(process: subprocess.Popen, line: bytes) -> int:
    """Send a rank a line, and return its exit status. Its input stays open for as long as the launcher lives."""
    assert process.stdin is not None
    with suppress(BrokenPipeError), open(process.stdin.fileno(), "wb", closefd=False) as pipe:
        pipe.write(line)
    return process.wait()


def _report_failure(status: int, processes: list[subprocess.Popen], error_file: IO[str]) -> int:
    """Print why the job has failed, and return its exit status. The other ranks' errors only follow from the first."""
    for rank, process in enumerate(processes):
        if process.returncode is None or process.returncode >= 0:
            continue
        killer = signal.Signals(-process.returncode)
        if killer not in (signal.SIGTERM, signal.SIGINT):
            hint = " Is the host out of memory?" if killer == signal.SIGKILL else ""
            message = f"Rank {rank} was ended by {killer.name}.{hint} Continue with `--resume`."
            print(f"hf-cp-trainer: {message}", file=sys.stderr)
        return 128 + killer
    error_file.seek(0)
    first_report = error_file.read().partition(_END_OF_REPORT)[0]
    if first_report:
        print(first_report, file=sys.stderr)
    return status


# In a rank


def is_launched() -> bool:
    """Whether this process is a rank, of this launcher or another."""
    return "WORLD_SIZE" in os.environ


def is_our_rank() -> bool:
    """Whether `launch` started this process."""
    return _ERROR_FILE in os.environ


def join_launcher() -> Any:
    """Return the launcher's payload. From now on this rank exits when the launcher does, even if that is killed."""
    line = sys.stdin.readline()
    if not line:  # the launcher has ended already
        sys.exit(1)

    def exit_with_launcher() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_launcher, daemon=True).start()
    return json.loads(line)


def fail_rank(report: str, status: int) -> NoReturn:
    """Hand an error to the launcher, and exit at once. A clean exit could wait for the other ranks."""
    sys.stdout.flush()
    try:
        os.write(int(os.environ[_ERROR_FILE]), (report + _END_OF_REPORT).encode(errors="replace"))
    except OSError:  # its disk may be the full one
        print(report, file=sys.stderr, flush=True)
    os._exit(status)
