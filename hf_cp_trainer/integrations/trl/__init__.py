"""What TRL's trainers need beyond `ContextParallelTrainer`.

`class X(ContextParallelTrainer, SFTTrainer)` gets support classes from this package, just before TRL's among its bases.
To support another trainer, add a file and a line to `SUPPORT`.
"""

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.trl.base import TrlSupport
from hf_cp_trainer.integrations.trl.reference import ReferenceSupport
from hf_cp_trainer.integrations.trl.rollouts import PolicyGradientSupport, RolloutSupport
from hf_cp_trainer.integrations.trl.sft import SftSupport

# The support class for each module that defines a trainer. It also serves that trainer's subclasses.
SUPPORT: dict[str, type] = {
    "trl.trainer.sft_trainer": SftSupport,
    "trl.trainer.dpo_trainer": ReferenceSupport,
    "trl.trainer.kto_trainer": ReferenceSupport,
    "trl.trainer.grpo_trainer": PolicyGradientSupport,
    "trl.trainer.rloo_trainer": PolicyGradientSupport,
    "trl.trainer.distillation_trainer": RolloutSupport,
}


def with_trl_support(cls: type, cp_trainer: type) -> type:
    """Return the class to instantiate for `cls`: a subclass with the support classes, if `cls` is a TRL trainer.

    Args:
        cls: The user's class.
        cp_trainer: `ContextParallelTrainer`, which is among its bases.
    """
    trl_bases = [base for base in cls.__mro__ if base.__module__.split(".")[0] == "trl"]
    if not trl_bases or issubclass(cls, TrlSupport):
        return cls
    trl_trainer = trl_bases[0]
    if cls.__mro__.index(trl_trainer) < cls.__mro__.index(cp_trainer):
        bases = f"{cp_trainer.__name__}, {trl_trainer.__name__}"
        raise TypeError(f"List `{cp_trainer.__name__}` first: `class {cls.__name__}({bases})`.")
    if any("_inner_training_loop" in vars(base) for base in trl_bases):
        raise UnsupportedError(
            f"{trl_trainer.__name__} takes its batches from rollout workers of its own, which context parallelism does "
            "not support. Use `GRPOTrainer` or `DistillationTrainer`."
        )
    support = next((SUPPORT[base.__module__] for base in trl_bases if base.__module__ in SUPPORT), TrlSupport)
    support_classes = [base for base in support.__mro__ if issubclass(base, TrlSupport)]
    return type(cls.__name__, (cls, *support_classes, trl_trainer), {"__module__": cls.__module__})
