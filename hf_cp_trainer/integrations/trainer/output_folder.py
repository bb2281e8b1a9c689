"""An output folder on disk: which files belong to a saved model, moving files aside, and the folder's lock."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from hf_cp_trainer.integrations.trainer.checkpoint_folder import BACKUP_PREFIX, TRAINER_STATE

# `push_to_hub` uploads the output folder, except for the names that start with an underscore.
EARLIER_RUNS = "_earlier-runs"
LOCK = "_hf-cp-trainer.lock"

MERGED = "merged"  # the subfolder for the model with its adapter merged in
MODEL_CARD = "README.md"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
CONTEXT_CONFIG = "context_config.json"  # beside an adapter: how its base model's context is extended
RUN_FILE = "run.yaml"
RUN_FILE_HEADER = "# Written by `hf-cp-trainer train`. To repeat the run: hf-cp-trainer train --config run.yaml"
METRICS_FILES = ("train_results.json", "eval_results.json", "all_results.json")  # of `Trainer.save_metrics`
GENERATION_CONFIG = "generation_config.json"
TRAINING_ARGS = "training_args.bin"
PROCESSOR_FILES = (
    "added_tokens.json",
    "additional_chat_templates",
    "audio_tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)

_FULL_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", ADAPTER_CONFIG, CONTEXT_CONFIG)
_GENERATED_CARD = re.compile(rb"\A---.*(library_name: peft|generated_from_trainer)", re.DOTALL)


def existing_files(folder: Path, names: Iterable[str]) -> list[Path]:
    """Return the paths of those `names` that exist in a folder."""
    return [folder / name for name in names if (folder / name).exists()]


def full_weight_files(folder: Path) -> list[Path]:
    """Return the weights of the full model in a folder, with their index."""
    return [path for path in folder.glob("*") if _FULL_WEIGHTS.fullmatch(path.name)]


def adapter_files(folder: Path) -> list[Path]:
    """Return the weights and the config of the PEFT adapter in a folder, and the model that it was merged into."""
    files = existing_files(folder, _ADAPTER_FILES)
    if files and (folder / MERGED / CONFIG).exists():
        files.append(folder / MERGED)
    return files


def saved_model_files(folder: Path) -> list[Path]:
    """Return all that a model's save has written into a folder, also if the save was cut short.

    A name such as `vocab.json` or `README.md` proves nothing. Without a sign of a saved model, such a file is the
    user's own.
    """
    full_weights = full_weight_files(folder)
    files = full_weights + adapter_files(folder)
    files += existing_files(folder, [GENERATION_CONFIG, TRAINING_ARGS, TRAINER_STATE])
    config = folder / CONFIG
    if config.is_file() and (full_weights or _is_model_config(config)):
        files.append(config)
    if not files:
        return []
    if not has_users_readme(folder):
        files += existing_files(folder, [MODEL_CARD])
    if has_run_file(folder):
        files += existing_files(folder, [RUN_FILE, *METRICS_FILES])
    return files + existing_files(folder, PROCESSOR_FILES)


def has_run_file(folder: Path) -> bool:
    """Whether a folder has a `run.yaml` that `hf-cp-trainer train` has written."""
    file = folder / RUN_FILE
    return file.is_file() and file.read_bytes().startswith(RUN_FILE_HEADER.encode())


def has_users_readme(folder: Path) -> bool:
    """Whether a folder has a `README.md` that neither PEFT nor a trainer has generated."""
    readme = folder / MODEL_CARD
    return readme.is_file() and not _GENERATED_CARD.match(readme.read_bytes())


def _is_model_config(file: Path) -> bool:
    """Whether transformers wrote this `config.json`. On a full disk it leaves an empty one."""
    content = file.read_bytes()
    return not content or b'"transformers_version"' in content


def move_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Move files and subfolders of `folder` into a new `_earlier-runs/N` there, and return that."""
    numbered = (folder / EARLIER_RUNS / str(number) for number in count(1))
    destination = next(path for path in numbered if not path.exists())
    destination.mkdir(parents=True)
    for path in sorted(paths):
        target = destination / path.name.removeprefix(BACKUP_PREFIX)
        if target.exists():  # a checkpoint and its backup are both there
            target = destination / path.name
        path.rename(target)
    return destination


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes' runs out of a folder until the block ends, or this process does."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file:
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise ValueError(f"Another run is writing to {folder}. Give another `output_dir`.") from None
        except (OSError, AttributeError):  # the file system or the platform has no locks
            pass
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / LOCK).unlink()
