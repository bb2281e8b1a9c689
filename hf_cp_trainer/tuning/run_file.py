"""`run.yaml`: the settings of a run, as a `--config` file that repeats it."""

import argparse
from collections.abc import Mapping
from pathlib import Path

import yaml

from hf_cp_trainer.integrations.trainer.output_folder import ADAPTER_CONFIG, RUN_FILE, RUN_FILE_HEADER, has_run_file
from hf_cp_trainer.model.loading import find_file
from hf_cp_trainer.options.config_file import FORMAT, FORMAT_KEY, read_config_file

# How a run made its examples, as far as the saved processor cannot say. Later commands on its model do the same.
PREPARATION = ("media_first", "processor_options", "video_frames", "video_fps", "video_tokens")


def write_run_file(folder: Path, settings: Mapping[str, object]) -> None:
    text = yaml.safe_dump({FORMAT_KEY: FORMAT, **settings}, sort_keys=False, allow_unicode=True)
    (folder / RUN_FILE).write_text(f"{RUN_FILE_HEADER}\n{text}", encoding="utf-8")


def recorded_preparation(flags: argparse.Namespace) -> dict[str, object]:
    """Return the options of the run that made `MODEL`, or its adapter, which a command on that model must share."""
    model = flags.lora_from or flags.model
    file = find_file(model, RUN_FILE)
    if file is None or not has_run_file(file.parent):
        return {}
    recorded = read_config_file(file)
    names = set(PREPARATION)
    if flags.video_frames or flags.video_fps:  # each excludes the other
        names -= {"video_frames", "video_fps"}
    if find_file(model, ADAPTER_CONFIG):  # an adapter has learnt to make up for its base's rounding
        names.add("load_in_4bit")
    return {name: recorded[name] for name in names & recorded.keys()}
