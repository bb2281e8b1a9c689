"""The command's output folder: where to resume, which files a run must not replace, and failures to write."""

import errno
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_cp_trainer.errors import summarize
from hf_cp_trainer.integrations.trainer.checkpoint_folder import (
    checkpoints_in,
    is_complete,
    last_complete_checkpoint,
    step_of,
)
from hf_cp_trainer.integrations.trainer.output_folder import (
    CONFIG,
    MERGED,
    METRICS_FILES,
    MODEL_CARD,
    PROCESSOR_FILES,
    RUN_FILE,
    existing_files,
    has_run_file,
    has_users_readme,
    saved_model_files,
)

_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
# safetensors and tokenizers put the errno into their messages. `torch.save` names only its stream.
_WRITE_FAILURE = re.compile(
    rf"os error ({'|'.join(map(str, _WRITE_ERRNOS))})\)|PytorchStreamWriter failed|unexpected pos \d+|iostream error"
)


def find_resume_point(folder: Path) -> Path | None:
    """Return the last complete checkpoint, or the folder itself if its final model is of a later step."""
    checkpoint = last_complete_checkpoint(folder)
    if is_complete(folder) and (checkpoint is None or step_of(folder) > step_of(checkpoint)):
        return folder
    return checkpoint


def check_inputs_not_replaced(
    folder: Path, inputs: Iterable[tuple[str, str | Path | None]], keeps_checkpoints: bool
) -> None:
    """Refuse an output folder in which the run would move or write over one of its own inputs.

    Args:
        folder: The output folder.
        inputs: What the user calls each, and its path or hub name.
        keeps_checkpoints: The run is resumed from a checkpoint, so the folder's checkpoints may be its own.
    """
    displaced = [path.resolve() for path in saved_model_files(folder)]
    if not keeps_checkpoints:
        displaced += [path.resolve() for path in checkpoints_in(folder)]
    for name, given in inputs:
        if not given or not Path(given).exists():
            continue
        path = Path(given).resolve()
        holds_weights = name in ("MODEL", "adapter")
        if (holds_weights and path == folder.resolve()) or any(map(path.is_relative_to, displaced)):
            raise ValueError(f"The run would replace its {name}, {given}. Give another `--output_dir` than {folder}.")


def check_users_files_not_replaced(folder: Path, merges: bool, pushes: bool) -> None:
    """Refuse a folder with a file of the user's own that the save would write over, or that would load as the model's.

    Args:
        folder: The output folder.
        merges: The run writes `merged/`.
        pushes: The run writes a model card for the hub.
    """
    names = [CONFIG, *PROCESSOR_FILES]
    if not has_run_file(folder):
        names += [RUN_FILE, *METRICS_FILES]
    if merges and any((folder / MERGED).glob("*")):
        names.append(MERGED)
    if pushes and has_users_readme(folder):
        names.append(MODEL_CARD)
    earlier_run = saved_model_files(folder)
    for path in existing_files(folder, names):
        if path not in earlier_run:
            raise ValueError(f"The run would replace your own {path}. Move it, or give another `--output_dir`.")


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    """Turn a failure to write into an `OSError` of one line. Each library has its own error for a full disk."""
    try:
        yield
    except Exception as error:
        has_write_errno = isinstance(error, OSError) and error.errno in _WRITE_ERRNOS
        if not has_write_errno and not _WRITE_FAILURE.search(str(error)):
            raise
        free_gib = shutil.disk_usage(folder).free / 2**30
        raise OSError(
            f"Cannot write to {folder}, whose disk has {free_gib:.1f} GiB of free space. {summarize(error)} Make room "
            "there, and continue with `--resume`."
        ) from error
