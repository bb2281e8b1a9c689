"""One rank's part in a run."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
import transformers

from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.errors import CHOICES
from hf_cp_trainer.integrations.checkpoints import last_whole_checkpoint
from hf_cp_trainer.integrations.trainer import ContextParallelTrainer
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.dataset import Data, held_out
from hf_cp_trainer.tuning.model import load_model, save_merged
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.tuning.progress import Progress
from hf_cp_trainer.tuning.ranks import split_ranks
from hf_cp_trainer.tuning.workers import default_workers, prefetch_one_step

DEFAULTS = {
    "output_dir": "outputs", "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "num_train_epochs": 1,
    "logging_steps": 1, "disable_tqdm": True,
}  # fmt: skip
DEPENDENT = ("learning_rate", "bf16", "activation_checkpointing", "dataloader_num_workers")  # None until filled in


def training_arguments(values: dict[str, Any], options: RunOptions, data: Data, parts: ModelParts) -> Any:
    on_gpu = torch.cuda.is_available() and not values["use_cpu"]
    defaults = {
        "learning_rate": 2e-4 if options.lora else 2e-5,
        "bf16": on_gpu and not values["fp16"],
        "activation_checkpointing": on_gpu and parts.outer.supports_gradient_checkpointing,
        "dataloader_num_workers": 1,
    }
    chosen = {x.name: values[x.name] for x in fields(transformers.TrainingArguments) if x.init}
    chosen |= {name: value for name, value in defaults.items() if chosen[name] is None}
    chosen |= {"use_cpu": not on_gpu, "remove_unused_columns": False, "label_names": ["labels"]}
    chosen["include_num_input_tokens_seen"] = "all" if data.collator.packing else "non_padding"
    return transformers.TrainingArguments(**chosen)


class _Trainer(ContextParallelTrainer):
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """With replicas, `set_epoch` cannot reach the packs once the loader skips, so epoch 0 would be dealt again."""
        dataloader.set_epoch(int(self.state.epoch))
        return super().get_resumed_dataloader(dataloader, num_batches)


@dataclass(frozen=True)
class Run:
    source: Pretrained
    parts: ModelParts  # of the model without weights
    data: Data
    survey: Survey
    options: RunOptions
    args: transformers.TrainingArguments
    chooses_workers: bool  # the user gave no `--dataloader_num_workers`

    def train(self) -> None:
        trainer = self._trainer()
        args = self.args
        checkpoint = self._checkpoint(trainer)
        if trainer.eval_dataset and not checkpoint:
            trainer.evaluate()
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
        if trainer.eval_dataset:
            trainer.evaluate()
        trainer.accelerator.end_training()
        if args.should_save:
            merged = self.options.merge and save_merged(self.source, self.data.collator.processor, args)
            print(f"Saved to {args.output_dir}" + (f", and merged to {merged}." if merged else "."))

    def _trainer(self) -> ContextParallelTrainer:
        args, data, budget = self.args, self.data, self.data.options.pack_length
        train, evaluation = held_out(self.survey, self.options.eval_rows)
        longest = data.collator.max_length if None in self.survey.lengths.values() else None
        longest = longest or max(self.survey.known_lengths, default=1)
        length = budget or longest * args.per_device_train_batch_size
        expected = split_ranks(args, self.options, self.parts, length, self.survey.share("media"))
        lengths = [self.survey.lengths[row] or 0 for row in train]
        seed = args.seed if args.data_seed is None else args.data_seed
        CHOICES.disabled = True
        trainer = _Trainer(
            model=load_model(self.source, data.collator.processor, self.options, args),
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

    def _checkpoint(self, trainer: ContextParallelTrainer) -> Any:
        given = self.args.resume_from_checkpoint
        if given or not self.options.resume:
            return {"true": True, "false": None}.get(str(given).lower(), given)
        last = trainer.accelerator.mesh.world.broadcast_object(last_whole_checkpoint(Path(self.args.output_dir)))
        return last and str(last)
