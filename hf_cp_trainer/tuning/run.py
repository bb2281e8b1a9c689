"""One rank's part in a run."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.errors import CHOICES
from hf_cp_trainer.integrations.accelerate.finite import NotFiniteError
from hf_cp_trainer.integrations.trainer.checkpoints import is_whole, on_each_disk, step_of
from hf_cp_trainer.integrations.trainer.output_folder import set_aside
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning import output
from hf_cp_trainer.tuning.dataset import Data, held_out
from hf_cp_trainer.tuning.launcher import STOPPED
from hf_cp_trainer.tuning.model import load_model, model_settings, save_merged, with_lora
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.tuning.progress import Progress, fact
from hf_cp_trainer.tuning.ranks import split_ranks
from hf_cp_trainer.tuning.trainer import TuningTrainer
from hf_cp_trainer.tuning.workers import default_workers, prefetch_one_step


@dataclass(frozen=True)
class Run:
    """A run whose model and data have been checked.

    Args:
        source: The model.
        parts: Of that model, built without weights.
        data: The rows and their collator.
        survey: What the data check found.
        options: The command's own.
        args: `Trainer`'s.
        chooses_workers: The user gave no `--dataloader_num_workers`.
    """

    source: Pretrained
    parts: ModelParts
    data: Data
    survey: Survey
    options: RunOptions
    args: transformers.TrainingArguments
    chooses_workers: bool

    @property
    def folder(self) -> Path:
        return Path(self.args.output_dir)

    def train(self) -> int:
        """Train and save, and return the command's status."""
        trainer = self._trainer()
        world = trainer.accelerator.mesh.world
        with ExitStack() as stack:
            with together(world):
                if world.rank == 0:
                    stack.enter_context(output.held(self.folder))
            checkpoint = world.broadcast_object(self._checkpoint())
            trainer.add_callback(_AtTrainBegin(lambda: self._clear_the_way(trainer, checkpoint)))
            if trainer.eval_dataset and not checkpoint and not self.args.eval_on_start:
                trainer.evaluate()
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            if trainer.state.global_step < trainer.state.max_steps:
                self._say(f"Stopped by SIGTERM, and saved step {trainer.state.global_step}. `--resume` goes on.")
                return STOPPED
            self._finish(trainer)
        return 0

    def _trainer(self) -> TuningTrainer:
        args, data, budget = self.args, self.data, self.data.options.pack_length
        train, evaluation = held_out(self.survey, self.options.eval_rows)
        longest = data.collator.max_length if None in self.survey.lengths.values() else None
        longest = longest or max(self.survey.known_lengths, default=1)
        length = budget or longest * args.per_device_train_batch_size
        expected = split_ranks(args, self.options, self.parts, length, self.survey.share("media"))
        lengths = [self.survey.lengths[row] or 0 for row in train]
        seed = args.seed if args.data_seed is None else args.data_seed
        CHOICES.disabled = True
        model = load_model(self.source, data.collator.processor, self.options, args)
        is_its_checkpoint = Path(self.source.name).resolve() == Path(args.resume_from_checkpoint or "/").resolve()
        trainer = TuningTrainer(
            data_settings={**data.settings, "eval_rows": len({example.row for example in evaluation})},
            model_settings=model_settings(None if is_its_checkpoint else model, self.options),
            model=with_lora(model, self.options) if self.options.lora else model,
            args=args,
            data_collator=data.collator,
            train_dataset=data.rows.select(train),
            eval_dataset=data.rows.select(evaluation) or None,
            processing_class=data.collator.processor,
            packs=PackingSampler(lengths, budget, seed=seed) if budget else None,
        )
        if self.chooses_workers:
            media_share = 1 if None in self.survey.lengths.values() else self.survey.share("media")
            args.dataloader_num_workers = default_workers(media_share * length, trainer.accelerator.mesh.peers.size)
        prefetch_one_step(args)
        trainer.remove_callback(transformers.PrinterCallback)
        if trainer.is_world_process_zero():
            trainer.add_callback(Progress(trainer, expected))
        return trainer

    def _checkpoint(self) -> Path | None:
        """Return the checkpoint to go on from. Unlike `--resume`, `--resume_from_checkpoint true` insists on one."""
        given = str(self.args.resume_from_checkpoint or "false")
        if given.lower() not in ("true", "false"):
            return Path(given)
        insists = given.lower() == "true"
        found = output.resume_point(self.folder) if insists or self.options.resume else None
        if insists and found is None:
            raise ValueError(f"No valid checkpoint found in {self.folder}. Leave `--resume_from_checkpoint` out.")
        return found

    def _clear_the_way(self, trainer: TuningTrainer, checkpoint: Path | None) -> None:
        """Once nothing is left to refuse, move an earlier run's files aside."""
        self._set_aside(trainer, lambda: output.not_leading_to(self.folder, checkpoint))
        if checkpoint and trainer.is_world_process_zero():
            fact("Resumed", f"{checkpoint}, at step {trainer.state.global_step} of {trainer.state.max_steps}")

    def _set_aside(self, trainer: TuningTrainer, find: Callable[[], list[Path]]) -> None:
        def move() -> None:
            if home := set_aside(self.folder, find()):
                fact("Earlier", f"the files of an earlier run in {self.folder} are now in {home}")

        on_each_disk(trainer.accelerator.mesh.world, self.args.should_save, move)

    def _finish(self, trainer: TuningTrainer) -> None:
        """Save the final model, unless a finished run was resumed and it is there. Then evaluate and merge it."""
        world, step = trainer.accelerator.mesh.world, trainer.state.global_step
        if not world.broadcast_object(is_whole(self.folder) and step_of(self.folder) == step):
            self._set_aside(trainer, lambda: output.result_in(self.folder))
            with output.writing_to(self.folder):
                trainer.save_result()
        loss = trainer.evaluate()["eval_loss"] if trainer.eval_dataset else 0.0
        trainer.accelerator.end_training()
        if not math.isfinite(loss):
            raise NotFiniteError(f"The model in {self.folder} has an evaluation loss of {loss}. Lower `learning_rate`.")
        if self.options.merge and self.args.should_save:
            with output.writing_to(self.folder):
                save_merged(self.source, self.data.collator.processor, self.args)
        merged = f", and merged to {self.folder / output.MERGED}" if self.options.merge else ""
        self._say(f"Saved to {self.folder}{merged}.")

    def _say(self, line: str) -> None:
        if self.args.should_save:
            print(line, flush=True)


class _AtTrainBegin(transformers.TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.action()
