"""One rank's part in a run of `hf-cp-trainer train`."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn
from transformers import PrinterCallback, TrainingArguments

from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.errors import CHOICES, NotFiniteError, warn_once
from hf_cp_trainer.integrations.trainer.output_folder import MERGED, RUN_FILE
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.memory.estimate import Recipe
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.run import RankOptions, RunOptions
from hf_cp_trainer.tuning.checks import check_batches, check_optimization
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.description import RunDescription
from hf_cp_trainer.tuning.launcher import STOPPED
from hf_cp_trainer.tuning.lora import add_lora, add_saved_adapter, lora_settings, save_merged
from hf_cp_trainer.tuning.methods.base import Ingredients, Method
from hf_cp_trainer.tuning.model import load_model, model_settings
from hf_cp_trainer.tuning.output import explaining_write_errors, find_resume_point
from hf_cp_trainer.tuning.progress import ProgressPrinter
from hf_cp_trainer.tuning.ranks import chosen_sizes, configure_mesh, count_replicas, engine_options
from hf_cp_trainer.tuning.settings import notable_settings, resolved_settings
from hf_cp_trainer.tuning.source import ModelSource
from hf_cp_trainer.tuning.towers import apply_tower_options
from hf_cp_trainer.tuning.trainer import TrainerSetup, TuningTrainer
from hf_cp_trainer.tuning.workers import default_num_workers, set_worker_defaults


@dataclass(frozen=True)
class Run:
    """A run whose model and data have been checked.

    Args:
        source: The model.
        parts: The parts of that model, built without weights.
        data: The rows and their collator.
        survey: What the data check found.
        options: The command's own options.
        ranks: Those for the ranks.
        args: `Trainer`'s arguments.
        method: With the command line, as its `flags`.
        argument_values: What `args` were built from.
    """

    source: ModelSource
    parts: ModelParts
    data: Data
    survey: Survey
    options: RunOptions
    ranks: RankOptions
    args: TrainingArguments
    method: Method
    argument_values: Mapping[str, object]

    @property
    def folder(self) -> Path:
        return Path(self.args.output_dir)

    def train(self) -> int:
        """Train and save, and return the command's exit status."""
        train_examples, eval_examples = map(self.method.entries, self.data.split(self.survey))
        memory = configure_mesh(self.args, self.ranks, self.parts, self._recipe())
        if memory and (warning := memory.warning()) and self.args.process_index == 0:
            warn_once(warning)
        is_packed = bool(self.data.options.pack_length)
        check_batches(self.args, len(train_examples), len(eval_examples), count_replicas(self.args), is_packed)
        check_optimization(self.args, self.parts.model)
        description = self._describe()
        trainer = self._build_trainer(train_examples, eval_examples, description)
        world = trainer.accelerator.mesh.world
        with trainer._cp_output_dir_locked():
            checkpoint = world.broadcast_object(self._find_checkpoint())
            if world.rank == 0:
                trainer.add_callback(ProgressPrinter(trainer, memory, self.source.extension, checkpoint))
            if eval_examples and not checkpoint and not self.args.eval_on_start:
                description.first_evaluation = trainer.evaluate()
            output = trainer.train(resume_from_checkpoint=checkpoint)
            if trainer._cp_was_stopped_by_sigterm():
                self._print(
                    f"Stopped by SIGTERM, and saved step {trainer.state.global_step}. Continue with `--resume`."
                )
                return STOPPED
            self._finish(trainer, output.metrics)
        return 0

    def _recipe(self) -> Recipe:
        """Return what the run's memory depends on, with its longest batch."""
        longest_sequence = self.data.longest_example(self.survey) + self.method.generated_tokens
        sequences = self.args.per_device_train_batch_size * self.method.sequences_per_entry
        tokens = self.data.options.pack_length or longest_sequence * sequences
        return Recipe(tokens, bool(self.options.lora), self.survey.share("media"), self.source.quantized_bits())

    def _has_unmeasured_media(self) -> bool:
        return None in self.survey.lengths.values()

    def _describe(self) -> RunDescription:
        """Return the run's description. The ranks must have been divided into groups."""
        ranks = chosen_sizes(self.args, self.ranks)
        data_flags = self.data.flags_to_repeat(self.method.flags.data, self.survey)
        settings = resolved_settings(
            self.method.flags, self.source, [self.options, ranks], data_flags, self.argument_values
        )
        return RunDescription(self.source, settings, notable_settings(settings))

    def _load_model(self) -> tuple[nn.Module, Settings]:
        """Return the model with its adapters, and the settings of it that a resumed run must share."""
        options = self.options
        model = load_model(self.source, self.data.collator.processor, self.args, is_frozen=bool(options.lora))
        settings = {
            "method": self.method.flags.method,
            **lora_settings(options, self.source),
            "freeze_towers": options.freeze_towers,
            "tower_learning_rate": options.tower_learning_rate,
        }
        if self.source.adapter:
            model = add_saved_adapter(model, self.source.adapter, is_trainable=True)
        if not self._resumes_model_itself():
            settings.update(model_settings(model, self.source.config()))
        if options.lora and not self.source.adapter:
            model = add_lora(model, options)
        apply_tower_options(model, options)
        return model, settings

    def _resumes_model_itself(self) -> bool:
        """Whether `MODEL` is the resumed checkpoint, standing in for its base. It cannot stand in for a reference."""
        resumed = self.args.resume_from_checkpoint
        if not resumed or self.method.has_reference:
            return False
        return Path(str(resumed)).resolve() == Path(self.source.adapter or self.source.name).resolve()

    def _build_trainer(
        self, train_examples: list[ExampleId], eval_examples: list[ExampleId], description: RunDescription
    ) -> TuningTrainer:
        """Load the model, and return its trainer."""
        CHOICES.disabled = True  # the summary says what was chosen
        collator = self.data.collator
        if extension := self.source.extension:  # other programs cut their inputs to this
            tokenizer = collator.tokenizer
            tokenizer.model_max_length = max(tokenizer.model_max_length, extension.max_position_embeddings)
        collator.share_media = self.ranks.share_prefixes
        model, settings = self._load_model()
        rows = self.data.rows.select(train_examples)
        data_settings = {**self.data.settings, "eval_rows": self.data.count_held_out(self.survey)}
        ingredients = Ingredients(
            setup=TrainerSetup(rows, data_settings, settings, description, self.options.tower_learning_rate),
            model=model,
            load_reference=partial(load_model, self.source, collator.processor, self.args, is_frozen=True),
            args=self.args,
            data=self.data,
            survey=self.survey,
            train_examples=train_examples,
            eval_examples=eval_examples,
            cp_config=engine_options(self.ranks),
            replicas=count_replicas(self.args),
        )
        trainer = self.method.build_trainer(ingredients)
        trainer.remove_callback(PrinterCallback)
        if self.method.flags.dataloader_num_workers is None:
            recipe = self._recipe()
            media_share = 1 if self._has_unmeasured_media() else recipe.media
            ranks_per_batch = trainer.accelerator.mesh.peers.size
            self.args.dataloader_num_workers = default_num_workers(media_share * recipe.length, ranks_per_batch)
        set_worker_defaults(self.args)
        return trainer

    def _find_checkpoint(self) -> str | None:
        """Return the checkpoint to resume. Unlike `--resume`, `--resume_from_checkpoint true` requires one."""
        given = str(self.args.resume_from_checkpoint or "false")
        if given.lower() not in ("true", "false"):
            return given
        is_required = given.lower() == "true"
        if not is_required and not self.options.resume:
            return None
        found = find_resume_point(self.folder)
        if found is None and is_required:
            raise ValueError(f"No valid checkpoint found in {self.folder}. Leave `--resume_from_checkpoint` out.")
        return None if found is None else str(found)

    def _finish(self, trainer: TuningTrainer, train_metrics: dict[str, float]) -> None:
        """Save the final model, evaluate it, write its results, and merge its adapter."""
        is_new = trainer.save_final_model()
        eval_metrics = trainer.evaluate() if trainer.eval_dataset else {}
        with explaining_write_errors(self.folder):
            if is_new:
                trainer.save_metrics("train", train_metrics)
            if eval_metrics and (is_new or not (self.folder / "eval_results.json").exists()):
                trainer.save_metrics("eval", eval_metrics)
            trainer.create_model_card()
        if self.args.push_to_hub:
            trainer.push_to_hub()
        trainer.accelerator.end_training()
        eval_loss = eval_metrics.get("eval_loss", 0.0)
        if not math.isfinite(eval_loss):
            raise NotFiniteError(
                f"The model in {self.folder} has an evaluation loss of {eval_loss}. Lower `learning_rate`."
            )
        if not self.options.merge:
            self._print(f"Saved to {self.folder}.")
            return
        if self.args.should_save:
            with explaining_write_errors(self.folder):
                save_merged(self.source, self.data.collator.processor, self.args)
                shutil.copy(self.folder / RUN_FILE, self.folder / MERGED)
        self._print(f"Saved to {self.folder}, and merged to {self.folder / MERGED}.")

    def _print(self, line: str) -> None:
        if self.args.should_save:
            print(line, flush=True)
