"""One rank's part in an evaluation."""

from datetime import timedelta

import torch
from accelerate.utils import InitProcessGroupKwargs, release_memory
from torch import nn
from transformers import TrainingArguments

from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.errors import NotFiniteError
from hf_cp_trainer.evaluation.results import Result
from hf_cp_trainer.evaluation.scoring import Scorer
from hf_cp_trainer.evaluation.subject import Subject
from hf_cp_trainer.integrations.accelerate.accelerator import ContextParallelAccelerator
from hf_cp_trainer.memory.estimate import Recipe
from hf_cp_trainer.options.evaluate import EvaluateDeviceOptions
from hf_cp_trainer.options.run import RankOptions
from hf_cp_trainer.tuning.context import limit_of
from hf_cp_trainer.tuning.lora import add_saved_adapter
from hf_cp_trainer.tuning.model import load_model
from hf_cp_trainer.tuning.ranks import configure_mesh, engine_options


def device_arguments(options: EvaluateDeviceOptions, seed: int) -> TrainingArguments:
    """Return the arguments that say where and how a model loads. On a launched rank, this joins the process group."""
    on_gpu = torch.cuda.is_available() and not options.use_cpu
    bf16 = on_gpu if options.bf16 is None else options.bf16
    return TrainingArguments(use_cpu=not on_gpu, bf16=bf16, seed=seed, report_to="none")


class Evaluator:
    """Evaluates models one after another, on one mesh of ranks.

    Args:
        subjects: All the models. Without `--cp`, the CP groups are those with which LoRA could train the largest.
        ranks: The options for the ranks.
        args: From `device_arguments`.
    """

    def __init__(self, subjects: list[Subject], ranks: RankOptions, args: TrainingArguments) -> None:
        largest = max(subjects, key=lambda subject: sum(weight.numel() for weight in subject.parts.model.parameters()))
        media_share = largest.loss_test.survey.share("media") if largest.loss_test else 0.0
        length = max(subject.longest_batch for subject in subjects)
        recipe = Recipe(length, lora=True, media=media_share, quantized_bits=largest.source.quantized_bits())
        configure_mesh(args, ranks, largest.parts, recipe)
        self._args = args
        self._ranks = ranks
        self.accelerator = ContextParallelAccelerator(
            cpu=args.use_cpu,
            mixed_precision="bf16" if args.bf16 else "no",
            parallelism_config=args.parallelism_config,
            kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=timedelta(seconds=args.ddp_timeout))],
            cp_config=engine_options(ranks),
        )

    def describe(self) -> str:
        mesh = self.accelerator.mesh
        precision = "bf16" if self._args.bf16 else "fp32"
        return f"{mesh.describe()}, {precision} on {mesh.device.type}"

    def evaluate(self, subject: Subject) -> Result:
        """Load a model, run its tests, and free it. Every rank must call it, and gets the same result."""
        result = self._measure(subject)
        self.accelerator.free_memory()
        release_memory()  # a sharded model goes only in a second collection of garbage
        if not result.is_finite:
            remedy = "Try `--no_bf16`, and check its weights." if self._args.bf16 else "Check its weights."
            raise NotFiniteError(f"The loss of {subject.name} is NaN or infinite. {remedy}")
        return result

    def _measure(self, subject: Subject) -> Result:
        scorer = Scorer(self.accelerator, self._load(subject))
        extension = subject.source.extension
        return Result(
            model=subject.name,
            limit=limit_of(subject.source.config()),
            extension=extension.describe() if extension else None,
            losses=subject.loss_test.run(scorer, self._ranks.share_prefixes) if subject.loss_test else None,
            cells=subject.needle_test.run(scorer) if subject.needle_test else [],
        )

    def _load(self, subject: Subject) -> nn.Module:
        source = subject.source
        with together(self.accelerator.mesh.world):  # only the first rank may read the weights
            model = load_model(source, subject.processor, self._args, is_frozen=True)
            if source.adapter:
                model = add_saved_adapter(model, source.adapter, is_trainable=False)
        return self.accelerator.prepare(model.requires_grad_(False).eval())
