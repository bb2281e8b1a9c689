"""How a command that runs on several ranks begins.

Started by hand, it checks the data and then starts itself again on each rank, which gets the check's result.
Under another launcher, the ranks share the check.
"""

import argparse
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from transformers import TrainingArguments

from hf_cp_trainer.cli.notes import silence_libraries
from hf_cp_trainer.compat.python import environment_defaults
from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.options.run import RankOptions
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.launcher import is_launched, is_our_rank, join_launcher, launch
from hf_cp_trainer.tuning.ranks import count_ranks, nccl_environment


@dataclass(frozen=True)
class Startup:
    """This process's part in a job.

    Args:
        words: The command line.
        num_gpus: Those that the job may use.
        ranks_to_start: 0 if this process is a rank itself, or the only one.
        payload: What our launcher has sent to this rank.
    """

    words: list[str]
    num_gpus: int
    ranks_to_start: int
    payload: dict[str, Any] | None

    def start_ranks(self, payload: Mapping[str, object]) -> int:
        """Run the command line on each rank, and return the job's exit status."""
        environment = {} if self.num_gpus else {"CUDA_VISIBLE_DEVICES": ""}
        return launch(["-m", "hf_cp_trainer.cli", *self.words], self.ranks_to_start, environment, payload)


@contextmanager
def starting(flags: argparse.Namespace) -> Iterator[Startup]:
    """Join our launcher if it has started this process, and set the job's environment for the block."""
    payload = join_launcher() if is_our_rank() else None
    transformers.logging.disable_progress_bar()
    if int(os.environ.get("RANK", 0)) > 0:  # the first rank says the same
        silence_libraries()
    num_gpus = 0 if flags.use_cpu else torch.cuda.device_count()
    parallelism = getattr(flags, "parallelism_config", None)
    num_ranks = 1 if is_launched() else count_ranks(RankOptions.from_flags(flags), parallelism, num_gpus)
    with environment_defaults(nccl_environment(num_gpus)):
        yield Startup(flags.words, num_gpus, num_ranks if num_ranks > 1 else 0, payload)


def survey_on_all_ranks(data: Data, args: TrainingArguments) -> Survey:
    """Check the data under another launcher, where each rank takes a share of the rows."""
    try:
        own_result: Survey | RowError = data.survey(args.process_index, args.world_size)
    except RowError as error:
        own_result = error
    results = gather_object([own_result])
    for result in results:
        if isinstance(result, RowError):
            raise result
    return Survey.joined(results)
