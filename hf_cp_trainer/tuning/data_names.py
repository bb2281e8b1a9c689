"""Opening the data that a command names: its `DATA` arguments, `--eval_data` and validation splits."""

from collections.abc import Mapping, Sequence

from hf_cp_trainer.data.amounts import DataName
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.files import Rows, open_rows
from hf_cp_trainer.data.mixture import Ingredient, Mixture
from hf_cp_trainer.data.sources import find_split
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.tuning.source import absolute


def data_paths(names: Sequence[str], held_out: HeldOutOptions) -> list[str]:
    """Return the files, folders and hub names of `DATA` and `--eval_data`, without their counts and weights."""
    return [DataName.parse(name).path for name in (*names, *(held_out.eval_data or ()))]


def absolute_names(names: Sequence[str]) -> list[str]:
    """Return names that hold in any working directory, with their counts and weights."""
    return [absolute(name.path) + name.suffix for name in map(DataName.parse, names)]


def open_mixture(names: Sequence[str], options: DataOptions, held_out: HeldOutOptions) -> tuple[Rows, Mixture]:
    """Return the rows of `DATA` followed by those for evaluation, and the mixture of them."""
    columns = _parse_columns(options)
    config = options.dataset_config
    takes_whole_train_split = options.dataset_split == "train" and not options.streamed_rows
    uses_validation = takes_whole_train_split and held_out.eval_rows is None and not held_out.eval_data
    parts: list[Rows] = []

    def count_rows(name: DataName, split: str) -> int:
        parts.append(open_rows(name.path, config, split, options.streamed_rows, options.media_dir, columns))
        return len(parts[-1])

    ingredients = []
    for_evaluation = [
        (name, find_split(name.path, config, ["validation", "test"]))
        for name in map(DataName.parse, held_out.eval_data or ())
    ]
    for name in map(DataName.parse, names):
        size = count_rows(name, options.dataset_split)
        validation = find_split(name.path, config, ["validation"]) if uses_validation else None
        ingredients.append(Ingredient(name, size, has_validation=bool(validation)))
        if validation and (DataName(name.path), validation) not in for_evaluation:
            for_evaluation.append((DataName(name.path), validation))
    for name, split in for_evaluation:
        ingredients.append(Ingredient(name, count_rows(name, split or "train"), evaluates=True, split=split))
    eval_rows = 0 if held_out.eval_data and held_out.eval_rows is None else held_out.eval_rows
    return Rows.joined(parts), Mixture(ingredients, eval_rows, options.sample_seed)


def _parse_columns(options: DataOptions) -> Columns:
    """Parse the flags for columns. Commas may separate their values, and a `--config` file may give a mapping."""
    ignored = [key for value in options.ignore_columns or () for key in str(value).split(",")]
    if isinstance(options.columns, Mapping):
        return Columns.of(options.columns, ignored)
    pairs = [pair.split("=") for value in options.columns or () for pair in value.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError("`--columns` takes words of the form OLD=NEW, such as `question=instruction`.")
    return Columns.of(dict(pairs), ignored)
