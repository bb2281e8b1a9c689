"""What TRL's trainers need beyond `ContextParallelTrainer`.

Each file here has a subclass of one of TRL's trainers. `class X(ContextParallelTrainer, SFTTrainer)` gets it as a last
base, so that it stands just before TRL's class. To support another trainer, add a file and a line to `SUPPORT`.
"""

from importlib import import_module

from hf_cp_trainer.errors import UnsupportedError

# For the module that defines a TRL trainer: the file here, and the class in it. They import TRL, so they load late.
SUPPORT = {
    "trl.trainer.sft_trainer": ("sft", "SftSupport"),
    "trl.trainer.dpo_trainer": ("reference", "DpoSupport"),
    "trl.trainer.kto_trainer": ("reference", "KtoSupport"),
}


def with_trl_support(cls: type, ours: type) -> type:
    """Return the class to instantiate for `cls`, which is a subclass of `ours`."""
    theirs = [base for base in cls.__mro__ if base.__module__.split(".")[0] == "trl"]
    for base in theirs:
        if any(name.startswith(("_generate", "generate")) for name in vars(base)):
            raise UnsupportedError(
                f"{base.__name__} generates text inside its training step, which context parallelism does not "
                f"support. Use {base.__name__} on its own, with cp_size=1."
            )
        if cls.__mro__.index(base) < cls.__mro__.index(ours):
            raise TypeError(f"List `{ours.__name__}` first: `class {cls.__name__}({ours.__name__}, {base.__name__})`.")
    found = [SUPPORT[base.__module__] for base in theirs if base.__module__ in SUPPORT]
    support = [getattr(import_module(f"{__name__}.{file}"), name) for file, name in found]
    missing = [kind for kind in support if not issubclass(cls, kind)]
    return type(cls.__name__, (cls, *missing), {"__module__": cls.__module__}) if missing else cls
