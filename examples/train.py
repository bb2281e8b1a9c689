"""Fine-tune a chat model on long conversations with images, video or audio.

    accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/train.py

With no arguments it LoRA-tunes SmolVLM-256M on questions about multi-page documents that it draws itself. This is an
ordinary `Trainer` script: only the name of the class is special. `hf-cp-trainer train` does the same with more checks.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import document_qa
import peft
from transformers import HfArgumentParser, PreTrainedModel, ProcessorMixin, TrainingArguments, set_seed
from transformers.hf_argparser import HfArg

from hf_cp_trainer import ChatCollator, ContextParallelTrainer, Pretrained, read_chats

DEMO_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINING_DEFAULTS = {
    "output_dir": "outputs/train",
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "learning_rate": 5e-4,
    "num_train_epochs": 1,
    "logging_steps": 4,
    "save_strategy": "no",
    "dataloader_num_workers": 1,
    "remove_unused_columns": False,  # the collator needs the raw rows
    "label_names": ["labels"],
}


@dataclass
class Options:
    """The flags besides those of `TrainingArguments`."""

    model: str = HfArg(default=DEMO_MODEL, help="A hub name or a folder.")
    dataset: str | None = HfArg(default=None, help="A data file, a folder or a hub name.")
    dataset_config: str | None = HfArg(default=None, help="The configuration of a hub data set.")
    dataset_split: str = HfArg(default="train", help="The split of a hub data set.")
    eval_rows: int = HfArg(default=4, help="Hold out this many last rows for evaluation.")
    packing: bool = HfArg(default=False, help="Flatten each batch into one sequence, without padding.")
    processor_options: str | None = HfArg(default=None, help="Arguments for the processor, as a JSON object.")
    video_frames: int | None = HfArg(default=None, help="Frames to sample from each video.")
    lora: bool = HfArg(default=True, help="Train LoRA adapters. --no_lora trains all the weights.")
    lora_r: int = HfArg(default=16, help="LoRA rank.")
    lora_alpha: int = HfArg(default=32, help="LoRA alpha. Updates are scaled by alpha / r.")
    lora_dropout: float = HfArg(default=0.0, help="Dropout probability of the adapters' input.")
    lora_target_modules: list[str] | None = HfArg(default=None, help="Default: the decoder's linears.")  # noqa: RUF009


def parse(options: type[Options] = Options, **defaults: object) -> tuple[Options, TrainingArguments]:
    parser = HfArgumentParser((options, TrainingArguments))
    parser.set_defaults(**TRAINING_DEFAULTS | defaults)
    return parser.parse_args_into_dataclasses()


def read_rows(options: Options) -> tuple[Sequence, Sequence]:
    """Return the rows to train on, and those that are held out."""
    data = options.dataset or document_qa.make_rows(12 + options.eval_rows)
    rows = read_chats(data, config=options.dataset_config, split=options.dataset_split)
    if not 0 <= options.eval_rows < len(rows):
        raise ValueError(f"There are {len(rows)} rows, so --eval_rows must be between 0 and {len(rows) - 1}.")
    num_train_rows = len(rows) - options.eval_rows
    return rows[:num_train_rows], rows[num_train_rows:]


def device_map(args: TrainingArguments) -> str | None:
    """Return "meta" on all ranks but the first. The trainer sends them the weights as it shards them."""
    return "meta" if args.process_index > 0 and os.environ.get("ACCELERATE_USE_FSDP") == "true" else None


def load(options: Options, args: TrainingArguments) -> tuple[PreTrainedModel, ProcessorMixin]:
    source = Pretrained(options.model)
    model = source.model(dtype="bfloat16" if args.bf16 else "float32", device_map=device_map(args))
    if options.model == DEMO_MODEL and options.dataset is None and options.processor_options is None:
        return model, source.processor(**document_qa.SMALL_SMOLVLM_IMAGES)
    return model, source.processor(**json.loads(options.processor_options or "{}"))


def add_lora(model: PreTrainedModel, options: Options) -> peft.PeftModel:
    decoder_layers = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear_names = [
        name
        for name, layer in model.named_modules()
        if layer in decoder_layers and type(layer).__name__ in ("Linear", "Conv1D")
        # PEFT refuses a Mamba layer's `out_proj`, and routers read their weight without calling the layer.
        if not name.endswith(("out_proj", "router", ".gate"))
    ]
    config = peft.LoraConfig(
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=options.lora_target_modules or linear_names,
    )
    return peft.get_peft_model(model, config)


def fine_tune(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    rows: tuple[Sequence, Sequence],
    options: Options,
    args: TrainingArguments,
) -> None:
    set_seed(args.seed)
    train_rows, eval_rows = rows
    collator = ChatCollator(processor, options.packing, options.video_frames, media_first=True)
    for row in chain(train_rows, eval_rows):  # a bad row raises now, and not hours into the run
        collator.read(row)
    trainer = ContextParallelTrainer(
        model=add_lora(model, options) if options.lora else model,
        args=args,
        train_dataset=train_rows,
        eval_dataset=eval_rows or None,
        data_collator=collator,
        processing_class=collator.processor,
    )
    loss_before = trainer.evaluate()["eval_loss"] if eval_rows else None
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    if eval_rows:
        loss_after = trainer.evaluate()["eval_loss"]
        trainer.accelerator.print(f"Evaluation loss: {loss_before:.4f} before, {loss_after:.4f} after.")
    trainer.accelerator.print(f"Saved to {args.output_dir}.")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    options, args = parse()
    rows = read_rows(options)
    model, processor = load(options, args)
    fine_tune(model, processor, rows, options, args)
