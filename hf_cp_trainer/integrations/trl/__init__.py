"""What TRL's trainers need beyond `ContextParallelTrainer`.

`class X(ContextParallelTrainer, SFTTrainer)` gets classes of this package just before TRL's in its bases. To support
another trainer, add a file and a line to `SUPPORT`.
"""

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.trl.base import TrlSupport
from hf_cp_trainer.integrations.trl.reference import ReferenceSupport
from hf_cp_trainer.integrations.trl.rollouts import PolicyGradientSupport, RolloutSupport
from hf_cp_trainer.integrations.trl.sft import SftSupport

# By the module that defines a trainer. It also holds for that trainer's subclasses.
SUPPORT: dict[str, type] = {
    "trl.trainer.sft_trainer": SftSupport,
    "trl.trainer.dpo_trainer": ReferenceSupport,
    "trl.trainer.kto_trainer": ReferenceSupport,
    "trl.trainer.grpo_trainer": PolicyGradientSupport,
    "trl.trainer.rloo_trainer": PolicyGradientSupport,
    "trl.trainer.distillation_trainer": RolloutSupport,
}


def with_trl_support(cls: type, ours: type) -> type:
    """Return the class to instantiate for `cls`, which is a subclass of `ours`."""
    theirs = [base for base in cls.__mro__ if base.__module__.split(".")[0] == "trl"]
    if not theirs or issubclass(cls, TrlSupport):
        return cls
    name = theirs[0].__name__
    if cls.__mro__.index(theirs[0]) < cls.__mro__.index(ours):
        raise TypeError(f"List `{ours.__name__}` first: `class {cls.__name__}({ours.__name__}, {name})`.")
    if any("_inner_training_loop" in vars(base) for base in theirs):
        raise UnsupportedError(
            f"{name} takes its batches from rollout workers of its own, which context parallelism does not support. "
            "Use `GRPOTrainer` or `DistillationTrainer`."
        )
    support = next((SUPPORT[base.__module__] for base in theirs if base.__module__ in SUPPORT), TrlSupport)
    before_trl = support.__mro__[: support.__mro__.index(TrlSupport) + 1]
    return type(cls.__name__, (cls, *before_trl, theirs[0]), {"__module__": cls.__module__})
