"""Fine-tune a chat model on long conversations with images, video or audio.

    accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/train.py

With no arguments it LoRA-tunes SmolVLM-256M on questions about multi-page documents that it draws itself. This is an
ordinary `Trainer` script: only the name of the class is special.
"""

import json
import os
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import document_qa
import peft
import transformers

from hf_cp_trainer import ChatCollator, ContextParallelTrainer, read_chats

DEMO_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINING_DEFAULTS = {
    "output_dir": "outputs/train", "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1,
    "learning_rate": 5e-4, "num_train_epochs": 1, "logging_steps": 4, "save_strategy": "no",
    "dataloader_num_workers": 1,
}  # fmt: skip


@dataclass
class Options:
    model: str = field(default=DEMO_MODEL, metadata={"help": "A hub name or a folder."})
    dataset: str | None = field(default=None, metadata={"help": "A data file, a folder or a hub name."})
    dataset_config: str | None = None
    dataset_split: str = "train"
    eval_rows: int = field(default=4, metadata={"help": "How many of the last rows to hold out. 0 skips evaluation."})
    packing: bool = field(default=False, metadata={"help": "Flatten each batch into one row, without padding."})
    processor_options: str | None = field(default=None, metadata={"help": "JSON for AutoProcessor.from_pretrained."})
    video_frames: int | None = field(default=None, metadata={"help": "Frames for each video; default: the model's."})
    lora: bool = field(default=True, metadata={"help": "Train LoRA adapters. --no_lora trains all the weights."})
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = field(default=None, metadata={"help": "Default: the decoder's linears."})


def parse(options: type[Options] = Options, **defaults: Any) -> tuple[Any, transformers.TrainingArguments]:
    parser = transformers.HfArgumentParser((options, transformers.TrainingArguments))
    parser.set_defaults(**TRAINING_DEFAULTS | defaults)
    options, args = parser.parse_args_into_dataclasses()
    args.remove_unused_columns, args.label_names = False, ["labels"]  # the collator needs the raw rows
    return options, args


def device_map(args: transformers.TrainingArguments) -> str | None:
    """Only the first rank reads the weights. The trainer sends them to the others as it shards them."""
    return "meta" if args.process_index > 0 and os.environ.get("ACCELERATE_USE_FSDP") == "true" else None


def load(options: Options, args: transformers.TrainingArguments) -> tuple[Any, Any]:
    settings = json.loads(options.processor_options or "{}")
    if options.processor_options is None and options.dataset is None and options.model == DEMO_MODEL:
        settings = document_qa.SMALL_SMOLVLM_IMAGES
    config = transformers.AutoConfig.from_pretrained(options.model)
    kinds = (transformers.AutoModelForImageTextToText, transformers.AutoModelForMultimodalLM)
    mappings = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING)
    found = (kind for kind, mapping in zip(kinds, mappings, strict=True) if type(config) in mapping)
    kind = next(found, transformers.AutoModelForCausalLM)
    dtype = "bfloat16" if args.bf16 else "float32"
    model = kind.from_pretrained(options.model, dtype=dtype, device_map=device_map(args), use_kernels=False)
    return model, transformers.AutoProcessor.from_pretrained(options.model, **settings)


def add_lora(model: Any, options: Options) -> Any:
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linears = [name for name, x in model.named_modules() if x in decoder and type(x).__name__ in ("Linear", "Conv1D")]
    # PEFT refuses a Mamba layer's `out_proj`, and routers read their weight without calling it.
    targets = options.lora_target_modules or [n for n in linears if not n.endswith(("out_proj", "router", ".gate"))]
    config = peft.LoraConfig(
        r=options.lora_r, lora_alpha=options.lora_alpha, lora_dropout=options.lora_dropout, target_modules=targets
    )
    return peft.get_peft_model(model, config)


def read_rows(options: Options) -> tuple[Any, Any]:
    """Return the rows to train on, and those held out."""
    data = options.dataset or document_qa.make_rows(12 + options.eval_rows)
    rows = read_chats(data, config=options.dataset_config, split=options.dataset_split)
    if not 0 <= options.eval_rows < len(rows):
        raise ValueError(f"There are {len(rows)} rows, so --eval_rows must be between 0 and {len(rows) - 1}.")
    return rows[: len(rows) - options.eval_rows], rows[len(rows) - options.eval_rows :]


def fine_tune(model: Any, processor: Any, rows: Any, options: Options, args: transformers.TrainingArguments) -> None:
    transformers.set_seed(args.seed)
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
    before = trainer.evaluate()["eval_loss"] if eval_rows else None
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"] if eval_rows else None
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Evaluation loss: {before:.4f} before, {after:.4f} after." if eval_rows else "No evaluation.")
        print(f"Saved to {args.output_dir}.")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    options, args = parse()
    rows = read_rows(options)
    fine_tune(*load(options, args), rows, options, args)
