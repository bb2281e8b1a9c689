"""Reading the options of a `--config` file."""

from pathlib import Path

import yaml

FORMAT_KEY = "format_version"
FORMAT = 1  # of the `run.yaml` that `train` writes. A file of the user's own needs none.


def read_config_file(file: Path) -> dict[str, object]:
    """Return a YAML file's values, under names with underscores."""
    try:
        values = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not YAML. {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{file} is no mapping. Write one `name: value` on each line.")
    if values.pop(FORMAT_KEY, FORMAT) != FORMAT:
        raise ValueError(f"{file} is from a later release of hf-cp-trainer. Upgrade the package.")
    return {str(key).replace("-", "_"): value for key, value in values.items()}
