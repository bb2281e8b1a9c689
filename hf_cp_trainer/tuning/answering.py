"""Answering prompts with transformers' `generate`. A sequence and its cache are not split."""

import copy
from typing import NamedTuple

import psutil
import torch
from transformers import BatchFeature, PreTrainedConfig

from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.conversation import Conversation, Row
from hf_cp_trainer.integrations.trainer.stopping import add_stop_tokens
from hf_cp_trainer.memory.allocator import GIB
from hf_cp_trainer.memory.sizes import cache_values
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.generate import GenerateOptions
from hf_cp_trainer.tuning.lora import add_saved_adapter
from hf_cp_trainer.tuning.source import ModelSource

_REMEDY = (
    "`generate` does not split a sequence, as `train` and `evaluate` do. Give it more GPUs, or leave such rows out "
    "with `--max_length` and `--long_rows drop`."
)


class Answer(NamedTuple):
    """What the model has written.

    Args:
        answer: Its text, without the tokens that end a turn.
        finished: The model has ended it, and `--max_new_tokens` has not.
        prompt_tokens: With those of media.
        answer_tokens: With the one that ends it.
    """

    answer: str
    finished: bool
    prompt_tokens: int
    answer_tokens: int


def check_cache_fits(config: PreTrainedConfig, length: int, on_gpu: bool) -> None:
    """Refuse a length whose keys and values alone would fill the memory."""
    if on_gpu:
        memory = sum(torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count()))
    else:
        memory = psutil.virtual_memory().total
    needed = cache_values(ModelParts.of(skeleton(config)), length) * _dtype(on_gpu).itemsize
    if needed > memory:
        raise ValueError(
            f"The cache for {length:,} tokens takes {needed / GIB:,.1f} GiB, and there are {memory / GIB:,.1f}. "
            + _REMEDY
        )


class Answerer:
    """Loads a model, with its layers spread over the GPUs, and answers one row at a time."""

    def __init__(self, source: ModelSource, collator: ChatCollator, options: GenerateOptions, on_gpu: bool) -> None:
        self.collator = collator
        model = source.model(dtype=_dtype(on_gpu), device_map="auto" if on_gpu else "cpu")
        self.config = copy.deepcopy(model.generation_config)
        self.config.update(
            max_new_tokens=options.max_new_tokens,
            do_sample=bool(options.temperature),
            num_beams=1,
            pad_token_id=collator.pad_id,
            use_cache=True,
        )
        if options.temperature:
            self.config.update(temperature=options.temperature, top_p=options.top_p or self.config.top_p)
        self.chat_config = copy.deepcopy(self.config)
        add_stop_tokens(self.chat_config, collator.template)
        self.model = add_saved_adapter(model, source.adapter, is_trainable=False) if source.adapter else model
        self.model.eval()

    def answer(self, row: Row) -> Answer:
        batch = self.collator([row])
        del batch["labels"]
        prompt_length = batch["input_ids"].shape[1]
        config = self.chat_config if isinstance(self.collator.read(row), Conversation) else self.config
        try:
            inputs = BatchFeature(batch).to(self.model.device, self.model.dtype)
            tokens = self.model.generate(**inputs, generation_config=config)[0, prompt_length:].tolist()
        except torch.OutOfMemoryError:
            raise ValueError(f"{row.where}: its {prompt_length:,} tokens do not fit in memory. {_REMEDY}") from None
        stop_tokens = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        return Answer(self.collator.decode_answer(tokens), tokens[-1] in stop_tokens, prompt_length, len(tokens))


def _dtype(on_gpu: bool) -> torch.dtype:
    return torch.bfloat16 if on_gpu else torch.float32
