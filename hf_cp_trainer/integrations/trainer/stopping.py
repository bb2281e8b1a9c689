"""A model that is trained on chats is saved to stop where it has learnt to end its turn."""

from typing import Any

from transformers import Trainer

from hf_cp_trainer.data.collator import ChatCollator


class StopTokens(Trainer):
    """With a `ChatCollator`, adds the template's stop tokens to the generation config. An adapter gets that too."""

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if (config := self._cp_generation_config()) is not None:
            template = self.data_collator.template
            learnt = template.tokenizer.convert_tokens_to_ids(sorted(template.stop_tokens))
            stops = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
            if new := [token for token in learnt if token not in stops]:
                config.eos_token_id = stops + new
                config._from_model_config = False  # or it would be made anew from the model's config
        return super()._prepare_for_training(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        config = self._cp_generation_config()
        if config is not None and hasattr(self.model, "peft_config") and self.args.should_save:
            config.to_json_file(f"{output_dir or self.args.output_dir}/generation_config.json")

    def _cp_generation_config(self) -> Any:
        return getattr(self.model, "generation_config", None) if isinstance(self.data_collator, ChatCollator) else None
