"""TRL's trainers that generate: GRPO, RLOO and distillation.

A CP group is one replica. Its first rank generates and computes the rewards, and the others take its results. The
log-probability passes are split as in any trainer.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from hf_cp_trainer.compat.fsdp import fsdp_units
from hf_cp_trainer.compat.torch import calls_replaced
from hf_cp_trainer.compat.trl import completions_sent_by, has_loss_by_micro_batch
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.batches import broadcast_keeping_devices
from hf_cp_trainer.distributed.randomness import share_random_state
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.integrations.accelerate.loaders import Loader
from hf_cp_trainer.integrations.trl.base import TrlSupport
from hf_cp_trainer.integrations.trl.groups import completions_grouped
from hf_cp_trainer.integrations.trl.prefill import prompts_prefilled_once
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.weights.usable import gathered_if_it_fits, reshard

T = TypeVar("T")


class RolloutSupport(TrlSupport):
    """Generates once for each CP group."""

    _cp_vllm_modes = ("server",)
    _cp_needs_even_batches = True  # TRL slices gathered rewards by the process's index
    _last_loaded_step: int  # TRL's: the step whose weights the vLLM server has

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        args = self.args
        mesh = self.accelerator.mesh
        if mesh.tp is not None:
            raise UnsupportedError("A trainer that generates cannot have `tp_size`. Give its ranks to `cp_size`.")
        if mesh.cp.size > 1 and getattr(args, "use_transformers_continuous_batching", False):
            raise UnsupportedError(
                "Context parallelism does not support `use_transformers_continuous_batching`, which casts the model "
                "in place. Turn it off, or use a vLLM server."
            )

    def get_train_dataloader(self) -> Loader:
        """Return the loader of prompts, for which TRL must count a CP group as one process."""
        with self.accelerator.counting_replicas():
            return super().get_train_dataloader()

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Inputs:
        """Make a batch of completions, and share the metrics that only the group's first rank has recorded."""
        batch = super()._generate_and_score_completions(*args, **kwargs)
        cp = self.accelerator.mesh.cp
        if cp.size > 1:
            own_metrics = {mode: dict(values) for mode, values in self._metrics.items()}
            metrics, tokens_seen = cp.broadcast_object((own_metrics, self.state.num_input_tokens_seen))
            self.state.num_input_tokens_seen = tokens_seen
            for mode, values in metrics.items():
                self._metrics[mode].update(values)
        return batch

    def _generate(self, *args: Any, **kwargs: Any) -> tuple:
        """Generate on the group's first rank, with the sequences not split."""
        stock_generate = super()._generate
        engine = self.accelerator.engine
        mesh = self.accelerator.mesh

        def generate() -> tuple:
            policy = engine.prepare(self.model).parts.outer
            with prompts_prefilled_once(policy) if engine.job.config.share_prefixes else nullcontext():
                return stock_generate(*args, **kwargs)

        if mesh.cp.size == 1:
            return generate()
        with self.accelerator.engine.paused():
            if not self.use_vllm:
                return self._cp_run_with_gathered_models(generate, needs_policy=True)
            self._cp_send_weights()
            with completions_sent_by(mesh.replicas.broadcast_object):
                return self._cp_run_with_gathered_models(generate)

    def _cp_send_weights(self) -> None:
        """Update the vLLM server's weights. Every rank must take part, so the first rank's generation cannot do it."""
        if self.state.global_step != self._last_loaded_step:
            reshard(self.model)
            self.vllm_generation.sync_weights()
            self._last_loaded_step = self.state.global_step

    def _cp_run_with_gathered_models(self, function: Callable[[], T], needs_policy: bool = False) -> T:
        """Run a function on the group's first rank, and return its result on all.

        The user's code in it may call the policy or the reference model, so those are gathered if they fit in memory.
        A call of one that does not fit is refused.

        Args:
            function: What to run.
            needs_policy: The function certainly calls the policy. If that does not fit, every rank runs the function.
        """
        job = self.accelerator.engine.job
        max_share = job.config.thresholds.gathered_policy_share
        models = [model for model in (self.model, getattr(self, "ref_model", None)) if model is not None]
        with ExitStack() as stack:
            for model in models:
                is_gathered = stack.enter_context(gathered_if_it_fits(model, job.mesh.world, job.dtype, max_share))
                if is_gathered:
                    continue
                if needs_policy and model is self.model:
                    return self._cp_first_ranks_result(function, all_ranks_run=True)
                for unit in fsdp_units(model):
                    stack.enter_context(calls_replaced(unit, _refuse_call))
            return self._cp_first_ranks_result(function)

    def _cp_first_ranks_result(self, function: Callable[[], T], all_ranks_run: bool = False) -> T:
        """Return what a function gives on the group's first rank, and take over that rank's random state."""
        cp = self.accelerator.mesh.cp
        with together(cp):
            result = function() if all_ranks_run or cp.rank == 0 else None
        share_random_state(cp)
        return broadcast_keeping_devices(cp, result)


class PolicyGradientSupport(RolloutSupport):
    """For GRPO and RLOO: counts completions by replica, groups them by prompt, and computes each reward once."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        args = self.args
        mesh = self.accelerator.mesh
        if mesh.cp.size == 1:
            return
        batch_size = args.per_device_train_batch_size * mesh.replicas.size * args.steps_per_generation
        is_default = args.steps_per_generation == args.gradient_accumulation_steps
        if batch_size != args.generation_batch_size and not is_default:
            warn_once(
                f"A CP group is one replica, so `steps_per_generation={args.steps_per_generation}` makes {batch_size} "
                f"completions at a time, not {args.generation_batch_size}. To change that, set `steps_per_generation`."
            )
        args.generation_batch_size = batch_size  # TRL's config has counted every rank
        _check_divisible("generation", batch_size, args.num_generations, "per_device_train_batch_size")
        if args.eval_strategy != "no":
            eval_batch_size = args.per_device_eval_batch_size * mesh.replicas.size
            eval_generations = args.num_generations_eval or args.num_generations
            _check_divisible("evaluation", eval_batch_size, eval_generations, "per_device_eval_batch_size")

    def _prepare_inputs(self, generation_batch: Inputs) -> Inputs:
        """Return a micro-batch. The completions of one prompt go into the same ones, so that they share it."""
        if not (self.accelerator.engine.job.config.share_prefixes and self._cp_sums_over_completions()):
            return super()._prepare_inputs(generation_batch)
        with completions_grouped(self):
            return super()._prepare_inputs(generation_batch)

    def _cp_sums_over_completions(self) -> bool:
        """Whether the update is the same however an optimizer step's completions are divided into micro-batches."""
        owners = [base for base in type(self).__mro__ if {"_compute_loss", "compute_loss"} & vars(base).keys()]
        known_modules = ("hf_cp_trainer.", "transformers.", "trl.trainer.")
        return all(base.__module__.startswith(known_modules) for base in owners) and not has_loss_by_micro_batch(self)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the rewards that the group's first rank computes."""
        calculate = partial(super()._calculate_rewards, *args, **kwargs)
        if self.accelerator.mesh.cp.size == 1:
            return calculate()
        has_reward_model = any(isinstance(function, nn.Module) for function in self.reward_funcs)
        if has_reward_model:  # its sequences are split, so every rank must call it
            return self._cp_first_ranks_result(calculate, all_ranks_run=True)
        with self.accelerator.engine.paused():
            return self._cp_run_with_gathered_models(calculate)


def _refuse_call(*args: object, **kwargs: object) -> None:
    raise UnsupportedError(
        "A reward function or `rollout_func` called a model that is too large to gather, and only the first rank of a "
        "CP group runs those. Give the model as one of `reward_funcs`, which every rank runs."
    )


def _check_divisible(kind: str, batch_size: int, num_generations: int, option: str) -> None:
    """Raise unless a batch holds all the completions of each of its prompts."""
    if batch_size % num_generations:
        raise ValueError(
            f"A CP group is one replica, so the {kind} batch has {batch_size} completions, which "
            f"`num_generations={num_generations}` does not divide. Change `{option}`, or `num_generations`."
        )
