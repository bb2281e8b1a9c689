"""One rank's part in a run of `hf-cp-trainer train`."""

import math
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel, PrinterCallback, TrainingArguments

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.errors import CHOICES
from hf_cp_trainer.integrations.accelerate.finite import NotFiniteError
from hf_cp_trainer.integrations.trainer.output_folder import MERGED
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.checks import check_batches, check_optimization
from hf_cp_trainer.tuning.dataset import Data, held_out
from hf_cp_trainer.tuning.launcher import STOPPED
from hf_cp_trainer.tuning.lora import add_lora, lora_settings, save_merged
from hf_cp_trainer.tuning.model import load_model, model_settings
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.tuning.output import explaining_write_errors, find_resume_point
from hf_cp_trainer.tuning.progress import ProgressPrinter
from hf_cp_trainer.tuning.ranks import LongestBatch, configure_mesh, count_replicas
from hf_cp_trainer.tuning.trainer import TuningTrainer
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
        args: `Trainer`'s arguments.
        chooses_workers: The user gave no `--dataloader_num_workers`.
    """

    source: Pretrained
    parts: ModelParts
    data: Data
    survey: Survey
    options: RunOptions
    args: TrainingArguments
    chooses_workers: bool

    @property
    def folder(self) -> Path:
        return Path(self.args.output_dir)

    def train(self) -> int:
        """Train and save, and return the command's exit status."""
        train_examples, eval_examples = held_out(self.survey, self.options.eval_rows)
        memory = configure_mesh(self.args, self.options, self.parts, self._longest_batch())
        is_packed = bool(self.data.options.pack_length)
        check_batches(self.args, len(train_examples), len(eval_examples), count_replicas(self.args), is_packed)
        check_optimization(self.args, self.parts.model)
        trainer = self._build_trainer(train_examples, eval_examples)
        world = trainer.accelerator.mesh.world
        with trainer._cp_output_dir_locked():
            checkpoint = world.broadcast_object(self._find_checkpoint())
            if world.rank == 0:
                trainer.add_callback(ProgressPrinter(trainer, memory, checkpoint))
            if eval_examples and not checkpoint and not self.args.eval_on_start:
                trainer.evaluate()
            trainer.train(resume_from_checkpoint=checkpoint)
            if trainer._cp_was_stopped_by_sigterm():
                self._print(
                    f"Stopped by SIGTERM, and saved step {trainer.state.global_step}. Continue with `--resume`."
                )
                return STOPPED
            self._finish(trainer)
        return 0

    def _longest_batch(self) -> LongestBatch:
        """Return the size of the largest batch. If media were not measured, examples may be as long as the limit."""
        longest_example = max(self.survey.known_lengths, default=1)
        if self._has_unmeasured_media():
            longest_example = self.data.collator.max_length or longest_example
        tokens = self.data.options.pack_length or longest_example * self.args.per_device_train_batch_size
        return LongestBatch(tokens, self.survey.share("media"))

    def _has_unmeasured_media(self) -> bool:
        return None in self.survey.lengths.values()

    def _build_trainer(self, train_examples: list[ExampleId], eval_examples: list[ExampleId]) -> TuningTrainer:
        """Load the model, and return its trainer."""
        CHOICES.disabled = True  # the summary says what was chosen
        collator = self.data.collator
        collator.share_media = self.options.share_prefixes
        model = load_model(self.source, collator.processor, self.args, is_frozen=bool(self.options.lora))
        trainer = TuningTrainer(
            data_settings={**self.data.settings, "eval_rows": len({example.row for example in eval_examples})},
            model_settings=self._model_settings(model),
            model=add_lora(model, self.options) if self.options.lora else model,
            args=self.args,
            data_collator=collator,
            train_dataset=self.data.rows.select(train_examples),
            eval_dataset=self.data.rows.select(eval_examples) or None,
            processing_class=collator.processor,
            packs=self._packing_sampler(train_examples),
            cp_config=ContextParallelConfig(
                fused_kernels=self.options.fused_kernels, share_prefixes=self.options.share_prefixes
            ),
        )
        trainer.remove_callback(PrinterCallback)
        if self.chooses_workers:
            batch = self._longest_batch()
            media_share = 1 if self._has_unmeasured_media() else batch.media_share
            ranks_per_batch = trainer.accelerator.mesh.peers.size
            self.args.dataloader_num_workers = default_num_workers(media_share * batch.tokens, ranks_per_batch)
        set_worker_defaults(self.args)
        return trainer

    def _model_settings(self, model: PreTrainedModel) -> Settings:
        """Return what a resumed run must share of its model. A checkpoint may stand in for its own base model."""
        resumed = self.args.resume_from_checkpoint
        if resumed and Path(str(resumed)).resolve() == Path(self.source.name).resolve():
            return lora_settings(self.options)
        return {**lora_settings(self.options), **model_settings(model, self.source.config())}

    def _packing_sampler(self, examples: list[ExampleId]) -> PackingSampler | None:
        if not self.data.options.pack_length:
            return None
        lengths = [self.survey.lengths[example] or 0 for example in examples]
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        prefixes = [self.survey.prefixes[example] for example in examples]
        return PackingSampler(lengths, self.data.options.pack_length, seed=seed, prefixes=prefixes)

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

    def _finish(self, trainer: TuningTrainer) -> None:
        """Save the final model, evaluate it, and merge its adapter."""
        trainer.save_final_model()
        eval_loss = trainer.evaluate()["eval_loss"] if trainer.eval_dataset else 0.0
        trainer.accelerator.end_training()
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
        self._print(f"Saved to {self.folder}, and merged to {self.folder / MERGED}.")

    def _print(self, line: str) -> None:
        if self.args.should_save:
            print(line, flush=True)
