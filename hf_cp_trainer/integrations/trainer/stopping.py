"""Saving a model so that generation stops where the model has learnt to end its turn."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import IterableDataset
from transformers import GenerationConfig, PreTrainedTokenizerBase, Trainer

from hf_cp_trainer.compat.trainer import ignored_flags_allowed
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.conversation import PlainText
from hf_cp_trainer.data.template import ChatTemplate
from hf_cp_trainer.integrations.accelerate.collation import chat_collator_in


class StopTokens(Trainer):
    """With a `ChatCollator`, saves the chat template's stop tokens in the generation config, also for an adapter."""

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        config = self._cp_generation_config()
        if config is not None:
            config.validate()  # so that a config that cannot be saved raises before the first step
            if collator := chat_collator_in(self.data_collator):
                add_stop_tokens(config, collator.template)
        return super()._prepare_for_training(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        config = self._cp_generation_config()
        collator = chat_collator_in(self.data_collator)
        with ExitStack() as stack:
            if config is not None:
                stack.enter_context(ignored_flags_allowed(config))
                if collator and hasattr(self.model, "peft_config") and self.args.should_save:
                    config.save_pretrained(output_dir or self.args.output_dir)  # PEFT does not
                    stack.enter_context(self._cp_closing_token_as_eos(collator))
            super()._save(output_dir, state_dict)

    def _cp_generation_config(self) -> GenerationConfig | None:
        return getattr(self.model, "generation_config", None)

    @contextmanager
    def _cp_closing_token_as_eos(self, collator: ChatCollator) -> Iterator[None]:
        """Make the token that closes an answer the EOS of the tokenizer that is saved in the block.

        An adapter is loaded with its base model's generation config, but with its own tokenizer.
        """
        template = collator.template
        processor = collator.tokenizer if self.processing_class is None else self.processing_class
        tokenizer: PreTrainedTokenizerBase = getattr(processor, "tokenizer", processor)
        eos_token = tokenizer.eos_token
        template_uses_eos = "eos_token" in str(collator.processor.chat_template)
        stops_at_eos = eos_token in template.stop_tokens
        if not template.answer_stop_token or stops_at_eos or template_uses_eos or self._cp_trains_on_plain_text():
            yield
            return
        tokenizer.eos_token = template.answer_stop_token
        try:
            yield
        finally:
            tokenizer.eos_token = eos_token

    def _cp_trains_on_plain_text(self) -> bool:
        """Whether the first row is plain text, which ends with the tokenizer's own EOS."""
        if self.train_dataset is None or isinstance(self.train_dataset, IterableDataset):
            return False
        try:
            return isinstance(self.data_collator.read(self.train_dataset[0]), PlainText)
        except ValueError:  # a subclass of the collator reads rows of its own form
            return False


def add_stop_tokens(config: GenerationConfig, template: ChatTemplate) -> None:
    """Append those of a template's stop tokens that are missing from a generation config's `eos_token_id`."""
    token_ids = template.tokenizer.convert_tokens_to_ids(sorted(template.stop_tokens))
    if isinstance(config.eos_token_id, int):
        present = [config.eos_token_id]
    else:
        present = list(config.eos_token_id or ())
    if missing := [token_id for token_id in token_ids if token_id not in present]:
        config.eos_token_id = present + missing
        config._from_model_config = False  # or it would be built again from the model's config
