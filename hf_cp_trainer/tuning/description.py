"""The files that describe a run beside its weights: `run.yaml`, an adapter's context, the metrics and the card."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_cp_trainer.integrations.trainer.output_folder import adapter_files, full_weight_files, has_users_readme
from hf_cp_trainer.tuning.card import Card
from hf_cp_trainer.tuning.run_file import write_run_file
from hf_cp_trainer.tuning.source import ModelSource

# The results that the card shows, by their keys in the log.
_TRAINING_RESULTS = {"loss": "Loss", "reward": "Reward", "rewards/accuracies": "Accuracy of the preferences"}


@dataclass
class RunDescription(TrainerCallback):
    """Writes the files. As a callback, it writes `run.yaml` as training begins.

    Args:
        source: The model that the run starts from.
        settings: Those of `run.yaml`.
        shown: The names of the settings that the card shows.
        first_evaluation: The metrics before the first step, which it adds to the log so that checkpoints keep them.
    """

    source: ModelSource
    settings: Mapping[str, object]
    shown: set[str]
    first_evaluation: Mapping[str, float] | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.first_evaluation:
            state.log_history.append({**self.first_evaluation, "epoch": 0, "step": 0})
        folder = Path(args.output_dir)
        has_model = adapter_files(folder) or full_weight_files(folder)  # which keeps its own file until it moves
        if args.should_save and not has_model:
            write_run_file(folder, self.settings)

    def write_beside_weights(self, folder: Path) -> None:
        """Write what a later command needs to load these weights, and to prepare examples for them."""
        write_run_file(folder, self.settings)
        if self.settings["lora"] and self.source.extension:
            self.source.extension.write(folder)

    def write_card(self, folder: Path, state: TrainerState) -> None:
        """Write the model card, unless the folder has a `README.md` of the user's own."""
        if has_users_readme(folder):
            return
        shown = {name: value for name, value in self.settings.items() if name in self.shown}
        card = Card(self.source, bool(self.settings["lora"]), str(self.settings["method"]), shown)
        card.write(folder, _results(state))


def _results(state: TrainerState) -> dict[str, float]:
    """Return the run's length, its last logged results, and its evaluations before and after."""
    results: dict[str, float] = {"Steps": state.global_step}
    if state.num_input_tokens_seen:
        results["Tokens"] = int(state.num_input_tokens_seen)
    for key, name in _TRAINING_RESULTS.items():
        if values := [log[key] for log in state.log_history if key in log]:
            results[f"{name}, as last logged in training"] = float(values[-1])
        evaluations = {log["step"]: float(log[f"eval_{key}"]) for log in state.log_history if f"eval_{key}" in log}
        for step, moment in ((0, "before"), (state.global_step, "after")):
            if step in evaluations:
                results[f"{name} on held-out rows, {moment}"] = evaluations[step]
    return results
