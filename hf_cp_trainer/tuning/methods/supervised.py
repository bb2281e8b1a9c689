"""`--method sft`."""

from typing import Any

import torch
from torch import nn
from transformers.trainer_utils import EvalLoopOutput

from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.plan.scale import count_targets
from hf_cp_trainer.tuning.methods.base import Ingredients, Method
from hf_cp_trainer.tuning.trainer import TuningTrainer


class SupervisedTrainer(TuningTrainer):
    """Trains on the model's own loss, and evaluates it by token."""

    _eval_sums: list[torch.Tensor]  # for each batch, [replicas, 2]: its summed loss and its targets

    def prediction_step(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> tuple:
        num_targets = count_targets(inputs["labels"][:, 1:])
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        sums = torch.stack([loss.float() * num_targets, loss.new_tensor(num_targets, dtype=torch.float32)])
        self._eval_sums.append(self.accelerator.gather_for_metrics(sums[None]))
        return loss, logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        """Evaluate with the mean loss over all tokens, as in training. `Trainer`'s is a mean of the batches' means."""
        self._eval_sums = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total_loss, num_targets = torch.cat(self._eval_sums).cpu().double().sum(0).tolist()
        output.metrics[f"{metric_key_prefix}_loss"] = total_loss / num_targets
        return output

    def _cp_only_own_loss_reads_logits(self) -> bool:
        """Whether only the model's own loss reads the logits. This class's `prediction_step` does not read them."""
        return self._cp_uses_models_loss()


class Supervised(Method):
    """Learns each row's answers."""

    learning_rate = 2e-5
    adapter_learning_rate = 2e-4

    def build_trainer(self, ingredients: Ingredients) -> SupervisedTrainer:
        data = ingredients.data
        return SupervisedTrainer(
            ingredients.setup,
            model=ingredients.model,
            args=ingredients.args,
            data_collator=data.collator,
            train_dataset=ingredients.setup.rows,
            eval_dataset=data.rows.select(ingredients.eval_examples) or None,
            processing_class=data.collator.processor,
            packs=_packing_sampler(ingredients),
            cp_config=ingredients.cp_config,
        )


def _packing_sampler(ingredients: Ingredients) -> PackingSampler | None:
    budget = ingredients.data.options.pack_length
    if not budget:
        return None
    survey = ingredients.survey
    args = ingredients.args
    lengths = [survey.lengths[example] or 0 for example in ingredients.train_examples]
    prefixes = [survey.prefixes[example] for example in ingredients.train_examples]
    seed = args.seed if args.data_seed is None else args.data_seed
    return PackingSampler(lengths, budget, seed=seed, prefixes=prefixes)
