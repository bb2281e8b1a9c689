"""TRL's trainers that generate: GRPO, RLOO and distillation.

A CP group is one replica. Its first rank generates and computes the rewards, and the others take its results. The
log-probability passes are split as in any trainer.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from torch import nn

from hf_cp_trainer.compat.fsdp import fsdp_units
from hf_cp_trainer.compat.torch import calls_replaced
from hf_cp_trainer.compat.trl import completions_sent_by
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.batches import broadcast_keeping_devices
from hf_cp_trainer.distributed.randomness import share_random_state
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.integrations.trl.base import TrlSupport
from hf_cp_trainer.weights.usable import reshard, running_alone_if_it_fits

T = TypeVar("T")


class RolloutSupport(TrlSupport):
    """Generates once for each CP group."""

    _cp_vllm_modes = ("server",)
    _cp_needs_even_batches = True  # TRL slices gathered rewards by the process's index

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        args, mesh = self.args, self.accelerator.mesh
        if mesh.cp.size > 1 and mesh.tp_size > 1:
            raise UnsupportedError("A trainer that generates cannot have both `cp_size` and `tp_size`. Remove one.")
        if mesh.cp.size > 1 and getattr(args, "use_transformers_continuous_batching", False):
            raise UnsupportedError(
                "Context parallelism does not support `use_transformers_continuous_batching`, which casts the model "
                "in place. Turn it off, or use a vLLM server."
            )

    def get_train_dataloader(self) -> Any:
        with self.accelerator.counting_replicas():
            return super().get_train_dataloader()

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        batch, cp = super()._generate_and_score_completions(*args, **kwargs), self.accelerator.mesh.cp
        if cp.size > 1:
            metrics = {mode: dict(values) for mode, values in self._metrics.items()}
            metrics, self.state.num_input_tokens_seen = cp.broadcast_object((metrics, self.state.num_input_tokens_seen))
            for mode, values in metrics.items():
                self._metrics[mode].update(values)
        return batch

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        generate, mesh = partial(super()._generate, *args, **kwargs), self.accelerator.mesh
        if mesh.cp.size == 1:
            return generate()
        with self.accelerator.engine.paused():
            if self.use_vllm:
                self._cp_send_weights()
                with completions_sent_by(mesh.replicas.broadcast_object):
                    return self._cp_alone(generate)
            return self._cp_alone(generate, needs_policy=True)

    def _cp_send_weights(self) -> None:
        """Every rank takes part in this, so it cannot be left to the first rank's generation."""
        if self.state.global_step != self._last_loaded_step:  # type: ignore[has-type]
            reshard(self.model)
            self.vllm_generation.sync_weights()
            self._last_loaded_step = self.state.global_step

    def _cp_alone(self, run: Callable[[], T], needs_policy: bool = False) -> T:
        """Run it on the first rank, with the models gathered if they fit: the user's functions may call them."""
        world, dtype = self.accelerator.mesh.world, self.accelerator.engine.job.dtype
        with ExitStack() as stack:
            for model in filter(None, (self.model, getattr(self, "ref_model", None))):
                if stack.enter_context(running_alone_if_it_fits(model, world, dtype)):
                    continue
                if needs_policy and model is self.model:
                    return self._cp_from_first_rank(run, all_run=True)
                for unit in fsdp_units(model):
                    stack.enter_context(calls_replaced(unit, _refuse_call))
            return self._cp_from_first_rank(run)

    def _cp_from_first_rank(self, run: Callable[[], T], all_run: bool = False) -> T:
        cp = self.accelerator.mesh.cp
        with together(cp):
            result = run() if all_run or cp.rank == 0 else None
        share_random_state(cp)
        return broadcast_keeping_devices(cp, result)


class PolicyGradientSupport(RolloutSupport):
    """Also counts the generations by replica, and computes each reward once."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        args, mesh = self.args, self.accelerator.mesh
        if mesh.cp.size == 1:
            return
        rows = args.per_device_train_batch_size * mesh.replicas.size * args.steps_per_generation
        if rows != args.generation_batch_size and args.steps_per_generation != args.gradient_accumulation_steps:
            warn_once(
                f"A CP group is one replica, so `steps_per_generation={args.steps_per_generation}` makes {rows} "
                f"completions at a time, not {args.generation_batch_size}. To change that, set `steps_per_generation`."
            )
        args.generation_batch_size = rows  # TRL's config has counted every rank
        _check_whole_groups("generation", rows, args.num_generations, "per_device_train_batch_size")
        if args.eval_strategy != "no":
            rows, each = args.per_device_eval_batch_size * mesh.replicas.size, args.num_generations_eval
            _check_whole_groups("evaluation", rows, each or args.num_generations, "per_device_eval_batch_size")

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        calculate = partial(super()._calculate_rewards, *args, **kwargs)
        if self.accelerator.mesh.cp.size == 1:
            return calculate()
        if any(isinstance(function, nn.Module) for function in self.reward_funcs):  # whose rows all ranks split
            return self._cp_from_first_rank(calculate, all_run=True)
        with self.accelerator.engine.paused():
            return self._cp_alone(calculate)


def _refuse_call(*_: Any, **__: Any) -> None:
    raise UnsupportedError(
        "A reward function or `rollout_func` called a model that is too large to gather, and only the first rank of a "
        "CP group runs those. Give the model as one of `reward_funcs`, which every rank runs."
    )


def _check_whole_groups(kind: str, rows: int, generations: int, option: str) -> None:
    if rows % generations:
        raise ValueError(
            f"A CP group is one replica, so the {kind} batch has {rows} rows, which `num_generations={generations}` "
            f"does not divide. Change `{option}`, or `num_generations`."
        )
