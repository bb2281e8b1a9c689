"""The options."""

from dataclasses import dataclass

STRATEGIES = ("auto", "all_to_all", "ring", "transformer_engine")
CHUNK_VALUES = 10**8  # of pixels or sound that a tower encodes at a time: about 60,000 patches


@dataclass(frozen=True, kw_only=True)
class ContextParallelConfig:
    """Options of the trainer and the accelerator. The defaults are the fast path, and no option changes the results.

    `cp_size` is not here: it comes from Accelerate's `ParallelismConfig`.

    Args:
        strategy: How attention communicates. `"all_to_all"` (Ulysses) exchanges tokens for heads, `"ring"` passes keys
            and values around, and `"auto"` uses Ulysses up to a node's size or the head count, and a ring beyond.
            For attention that looks only a short way back, `"auto"` exchanges just those keys.
            `"transformer_engine"` uses that package's ring, for plain causal attention.
        keep_attention: Keep attention's output through activation checkpointing, so that its forward kernel runs
            once. `None` keeps it for as many layers as fit in memory.
        head_groups: Exchange a rank's heads in this many groups, so that one group's transfer overlaps another's
            compute. `None` uses two for long rows when a rank has at least two key/value heads.
        loss_chunk_tokens: How many tokens' logits exist at once.
        mlp_chunk_tokens: A rank with more tokens than this runs its MLPs in chunks of this size.
        shard_logits: Keep the logits sharded under any loss. With `False`, only the model's own loss does, and other
            callers get ordinary tensors of the whole rows.
        collate_once: On each node, only the first rank of a CP group runs the collator, and the others map its batch.
            Use it when the collator decodes media. `None` turns it on for a `ChatCollator` that has a processor.
    """

    strategy: str = "auto"
    keep_attention: bool | None = None
    head_groups: int | None = None
    loss_chunk_tokens: int = 2048
    mlp_chunk_tokens: int = 32768
    shard_logits: bool = True
    collate_once: bool | None = None

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise ValueError(f"`strategy` is {self.strategy!r}. Choose one of {', '.join(STRATEGIES)}.")
        for name in ("keep_attention", "collate_once"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"`{name}` is {getattr(self, name)!r}. Give True, False or None.")
        if not isinstance(self.shard_logits, bool):
            raise ValueError(f"`shard_logits` is {self.shard_logits!r}. Give True or False.")
        for name in ("head_groups", "loss_chunk_tokens", "mlp_chunk_tokens"):
            value = getattr(self, name)
            if not (type(value) is int and value > 0) and not (name == "head_groups" and value is None):
                raise ValueError(f"`{name}` is {value!r}. Give a positive integer.")


def config_or_default(cp_config: ContextParallelConfig | None) -> ContextParallelConfig:
    if not isinstance(cp_config, ContextParallelConfig | None):
        raise TypeError(f"`cp_config` is a {type(cp_config).__name__}. Give a `ContextParallelConfig`.")
    return cp_config or ContextParallelConfig()
