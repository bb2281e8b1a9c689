"""The settings that a run's result depends on, and the refusal to resume a run with different ones."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import IterableDataset

from hf_cp_trainer.data.cache import digest
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.data.inventory import fingerprint_rows
from hf_cp_trainer.integrations.accelerate.collation import chat_collator_in
from hf_cp_trainer.integrations.trainer.checkpoint_folder import has_only_sharded_weights, merge_command
from hf_cp_trainer.integrations.trainer.loaders import ReplicaLoaders
from hf_cp_trainer.integrations.trainer.run_record import RunRecord, Settings, describe_changes

FINGERPRINT_DIGITS = 16
PACKS_SHARE = "packs share prefixes"
STEP_BATCH_SIZE = "batch size of an optimizer step"
# The optimizer's saved state would silently overrule new values of these.
OPTIMIZER_ARGUMENTS = ("optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
# The same settings, by their keys in an optimizer's parameter groups.
PARAM_GROUP_KEYS = {
    "initial_lr": "learning_rate",
    "weight_decay": "weight_decay",
    "betas": "adam_beta1, adam_beta2",
    "eps": "adam_epsilon",
}
LORA_FIELDS = ("r", "lora_alpha", "use_rslora")


class RunSettings(ReplicaLoaders):
    """Lists a run's settings for its record, and compares them with those of the checkpoint that it resumes."""

    _cp_resumed_record: RunRecord | None = None
    _cp_fingerprint: Settings | None = None  # of the data, taken once in each `train()`

    # The settings

    def _cp_data_settings(self) -> Settings:
        """Return the settings that decide which examples each step gets."""
        if self._cp_fingerprint is None:
            self._cp_fingerprint = self._cp_fingerprint_data()
        settings = dict(self._cp_fingerprint)
        if collator := chat_collator_in(self.data_collator):
            template = collator.processor.chat_template
            settings["chat template's fingerprint"] = digest(template)[:FINGERPRINT_DIGITS]
        if hasattr(self.train_dataset, "__len__"):
            settings["len(train_dataset)"] = len(self.train_dataset)
        if self._cp_packs is not None:
            packs = self._cp_training_packs()
            settings[PACKS_SHARE] = packs.shares_prefixes
            return settings | {STEP_BATCH_SIZE: self._cp_batches_per_step(), "packs": packs.describe()}
        settings.update(self._cp_sampling_settings())
        if isinstance(self.train_dataset, IterableDataset):
            settings.update(self._cp_stream_settings())
        return settings

    def _cp_fingerprint_data(self) -> Settings:
        """Return a hash of the training data's content, if the data come from `read_chats`. This reads every row."""
        if not isinstance(self.train_dataset, Rows):
            return {}
        return {"train_dataset's fingerprint": fingerprint_rows(self.train_dataset)[:FINGERPRINT_DIGITS]}

    def _cp_sampling_settings(self) -> Settings:
        """Return the settings that decide the order and the batches of data that are not packed."""
        args = self.args
        global_batch_size = args.per_device_train_batch_size
        if not self.accelerator.split_batches:
            global_batch_size *= self.accelerator.mesh.replicas.size
        settings = {
            STEP_BATCH_SIZE: global_batch_size * args.gradient_accumulation_steps,
            "train_sampling_strategy": args.train_sampling_strategy,
            "dataloader_drop_last": args.dataloader_drop_last,
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }
        if args.dataloader_drop_last and hasattr(self.train_dataset, "__len__"):
            settings["examples that dataloader_drop_last drops"] = len(self.train_dataset) % global_batch_size
        if args.train_sampling_strategy == "group_by_length":  # it shuffles with the generator that seeds new workers
            settings["dataloader_persistent_workers"] = args.dataloader_persistent_workers
        return settings

    def _cp_stream_settings(self) -> Settings:
        """Return how a stream is divided among its readers. Each has its own shards, so they decide its order."""
        replicas = self.accelerator.mesh.replicas.size
        is_dispatched = self.accelerator.dispatch_batches is not False and not self.accelerator.split_batches
        reading_replicas = 1 if is_dispatched else replicas
        workers = max(1, self.args.dataloader_num_workers)  # without workers, the rank itself is the one reader
        settings = {"replicas that read the stream": reading_replicas, "dataloader_num_workers": workers}
        if reading_replicas * workers > 1:  # the readers take turns batch by batch
            settings["per_device_train_batch_size"] = self.args.per_device_train_batch_size
        return settings

    def _cp_training_settings(self) -> Settings:
        """Return the settings of the optimizer and the adapters."""
        settings = {name: getattr(self.args, name) for name in OPTIMIZER_ARGUMENTS}
        for adapter, config in getattr(self.model, "peft_config", {}).items():
            settings.update(_lora_settings(adapter, vars(config)))
        return settings

    # Refusing different ones

    def _cp_check_settings(self, checkpoint: Path) -> None:
        """Raise if this run's settings differ from the checkpoint's. Without a record, only adapters show theirs."""
        record = self._cp_resumed_record
        training_before = record.training if record else _read_lora_settings(checkpoint)
        changes = describe_changes(training_before, self._cp_training_settings())
        hint = ""
        if record and not self.args.ignore_data_skip:
            data = self._cp_data_settings()
            changes = describe_changes(record.data, data) + changes
            if data[STEP_BATCH_SIZE] != record.data[STEP_BATCH_SIZE]:
                hint = (
                    f" The batch size of an optimizer step is the replicas (now {self.accelerator.mesh.replicas.size}) "
                    "times `gradient_accumulation_steps` times `per_device_train_batch_size`."
                )
        if changes:
            raise ValueError(self._cp_describe_refusal(checkpoint, changes) + hint)

    @contextmanager
    def _cp_checking_optimizer_settings(self, checkpoint: Path) -> Iterator[None]:
        """Raise if the block, which loads the optimizer's state, overrules the optimizer's settings.

        This covers checkpoints without a record, and the learning rate of an optimizer that a script has built.
        """
        keys = ["initial_lr"] if self._cp_resumed_record else list(PARAM_GROUP_KEYS)

        def settings_by_group() -> list[Settings]:
            groups = self.optimizer.param_groups
            settings = [{PARAM_GROUP_KEYS[key]: group[key] for key in keys if key in group} for group in groups]
            return json.loads(json.dumps(settings, default=float))

        requested = settings_by_group()
        yield
        if not isinstance(self.lr_scheduler, LambdaLR):  # other schedules may change these settings themselves
            return
        for before, now in zip(settings_by_group(), requested, strict=True):
            if changes := describe_changes(before, now):
                raise ValueError(self._cp_describe_refusal(checkpoint, changes))

    def _cp_describe_refusal(self, checkpoint: Path, changes: list[str]) -> str:
        refusal = f"{checkpoint} is from a run with other settings: {'; '.join(changes)}. Restore that to resume"
        new_run = f"start a new run from its weights with {self._cp_describe_new_run(checkpoint)}"
        if not has_only_sharded_weights(checkpoint):
            return f"{refusal}, or {new_run}."
        if command := merge_command(checkpoint):
            return f"{refusal}, or merge its shards with `{command}`, and {new_run}."
        return f"{refusal}."

    def _cp_describe_new_run(self, checkpoint: Path) -> str:
        """Return what starts a new run from a checkpoint's weights, for the refusal's remedy."""
        if hasattr(self.model, "peft_config"):
            return f"`PeftModel.from_pretrained(base, {str(checkpoint)!r}, is_trainable=True)`"
        return f"`from_pretrained({str(checkpoint)!r})`"


def _lora_settings(adapter: str, config: Mapping[str, object]) -> Settings:
    """Return the fields of an adapter's config that decide the shape and the scale of its weights."""
    prefix = "" if adapter == "default" else f"{adapter}."
    return {prefix + name: config[name] for name in LORA_FIELDS if name in config}


def _read_lora_settings(checkpoint: Path) -> Settings:
    """Return the settings of a checkpoint's adapters. PEFT saves each but the default one in a subfolder."""
    settings: dict[str, object] = {}
    for file in [*checkpoint.glob("adapter_config.json"), *checkpoint.glob("*/adapter_config.json")]:
        adapter = "default" if file.parent == checkpoint else file.parent.name
        settings.update(_lora_settings(adapter, json.loads(file.read_bytes())))
    return settings
