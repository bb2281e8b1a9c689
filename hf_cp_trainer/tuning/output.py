"""The command's output folder: one run at a time, and never the files of two runs together."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_cp_trainer.errors import summarize
from hf_cp_trainer.integrations.trainer.checkpoints import STATE, is_whole, last_whole_checkpoint, step_of
from hf_cp_trainer.integrations.trainer.output_folder import adapter_in, checkpoints_in, full_model_in

MERGED = "merged"
LOCK = ".hf-cp-trainer.lock"
_BESIDE_THE_WEIGHTS = (
    "added_tokens.json",
    "additional_chat_templates",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "training_args.bin",
    "video_preprocessor_config.json",
    "vocab.json",
    STATE,
)


def result_in(folder: Path) -> list[Path]:
    """Return the files of the final model in `folder`, and any others that saving one would write over."""
    adapter = adapter_in(folder)
    named = [folder / name for name in _BESIDE_THE_WEIGHTS]
    named += [folder / "README.md"] if adapter else []  # PEFT's model card
    named += [folder / MERGED] if (folder / MERGED / "config.json").exists() else []
    return [*full_model_in(folder), *adapter, *filter(Path.exists, named)]


def not_leading_to(folder: Path, checkpoint: Path | None) -> list[Path]:
    """Return what in `folder` is no part of a run that starts from `checkpoint`, or from the beginning."""
    if checkpoint is None or folder.resolve() not in (checkpoint.resolve(), checkpoint.resolve().parent):
        return result_in(folder) + checkpoints_in(folder)
    return [x for x in checkpoints_in(folder) if is_whole(x) and step_of(x) > step_of(checkpoint)]


def resume_point(folder: Path) -> Path | None:
    """Return the last whole checkpoint, or the folder itself if its final model is of a later step."""
    found = [last_whole_checkpoint(folder), folder if is_whole(folder) else None]
    return max(filter(None, found), key=step_of, default=None)


def check_apart(folder: Path, inputs: dict[str, str | None], resumes: bool) -> None:
    """Refuse an output folder whose files, which a run moves or writes over, are among the run's inputs."""
    displaced = result_in(folder) + ([] if resumes else checkpoints_in(folder))
    for name, given in inputs.items():
        if not given or not Path(given).exists():
            continue
        path = Path(given).resolve()
        is_model_folder = name == "MODEL" and path == folder.resolve()
        if is_model_folder or any(path.is_relative_to(x.resolve()) for x in displaced):
            raise ValueError(f"The run would replace its {name}, {given}. Give another `--output_dir` than {folder}.")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder until the block ends, or this process does."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ValueError(f"Another run is writing to {folder}. Give another `--output_dir`.") from None
        except OSError:  # the file system has no locks
            pass
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / LOCK).unlink()


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Make a failure to write an `OSError` of one line. Each format's library has its own error for a full disk."""
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        free = shutil.disk_usage(folder).free / 2**30
        raise OSError(
            f"Cannot write to {folder}, whose disk has {free:.1f} GiB of free space. {summarize(error)} Make room "
            "there, and go on with `--resume`."
        ) from error
