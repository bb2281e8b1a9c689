"""The options of the trainer and the accelerator."""

from dataclasses import dataclass, field

STRATEGIES = ("auto", "all_to_all", "ring", "transformer_engine")


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The sizes at which the engine changes its way of working. They are no public interface.

    Tests lower them, so that small models on a CPU take the paths of long sequences on a GPU.

    Args:
        fusing_devices: The kinds of device on which small operations are compiled into fused kernels.
        fused_tokens: A shard of up to this many tokens is not fused, since that would not repay the compiler's time.
        fused_tower_values: A tower's attention with up to this many values of queries is not fused.
        fp8_features: A linear layer with fewer inputs or outputs than this does not run in FP8.
        tower_chunk_values: The values of pixels or sound that a tower encodes at a time: about 60,000 patches.
        exchanged_query_values: Ulysses exchanges up to this many values of queries at once, and more in turns.
        head_imbalance: The head's tokens are spread evenly once a rank has this many times the mean.
        head_imbalance_tokens: A rank may have this many tokens beyond that.
        logit_block_values: An operation after the head sees about this many logits at once.
        unsharded_gradient_values: Up to this many values of gradients stay unsharded between micro-batches.
        in_place_gather_values: A layer's weight of this many values has an all-gather of its own, and is not copied.
        gathered_policy_share: To generate, a model is gathered if it takes at most this share of the free memory.
        full_checkpoint_bytes: With more trainable weights and optimizer state, checkpoints are sharded by default.
    """

    fusing_devices: tuple[str, ...] = ("cuda",)
    fused_tokens: int = 2048
    fused_tower_values: int = 2**23
    fp8_features: int = 512
    tower_chunk_values: int = 10**8
    exchanged_query_values: int = 2**28
    head_imbalance: float = 1.125
    head_imbalance_tokens: int = 256
    logit_block_values: int = 2**25
    unsharded_gradient_values: int = 2**29
    in_place_gather_values: int = 2**25
    gathered_policy_share: float = 0.5
    full_checkpoint_bytes: int = 2**35


@dataclass(frozen=True, kw_only=True)
class ContextParallelConfig:
    """Options of the trainer and the accelerator. The defaults are the fast path, and no option changes the results.

    `cp_size` and `tp_size` are not here: they come from Accelerate's `ParallelismConfig`.

    Args:
        strategy: How attention communicates. `"all_to_all"` (Ulysses) exchanges tokens for heads, `"ring"` passes keys
            and values around, and `"auto"` uses Ulysses up to a node's size or the head count, and a ring beyond.
            For attention that looks only a short way back, `"auto"` exchanges just those keys.
            `"transformer_engine"` uses that package's ring, for plain causal attention.
        keep_attention: Keep attention's output through activation checkpointing, so that its forward kernel runs
            once. `None` keeps it for as many layers as fit in memory.
        head_groups: Exchange a rank's heads in this many groups, so that one group's transfer overlaps another's
            compute. `None` uses two for long sequences when a rank has at least two key/value heads.
        loss_chunk_tokens: How many tokens' logits exist at once.
        mlp_chunk_tokens: A rank with more tokens than this runs its MLPs in chunks of this size.
        shard_logits: Keep the logits sharded under any loss. With `False`, only the model's own loss does, and other
            callers get ordinary tensors of the full sequences.
        collate_once: On each node, only the first rank of a CP group runs the collator, and the others map its batch.
            Use it when the collator decodes media. `None` turns it on for a `ChatCollator` that has a processor.
        fused_kernels: Run the faster forms of norms, RoPE, MLPs, LoRA, experts, scans, the softmax and the towers.
            With `False` these run the model's own code, which helps to find the cause of a numerical problem.
        share_prefixes: Compute the tokens and media that several sequences of a batch begin with only once, if that
            saves a tenth of its tokens. The sequences then also share those tokens' dropout masks.
        ep_size: Deal each layer's experts out to this many ranks, and send the tokens to them. It takes no ranks of its
            own, and must divide the number of ranks.
        sequence_parallel: With `tp_size`, give the ranks of a TP group different tokens outside attention and the MLPs.
    """

    strategy: str = "auto"
    keep_attention: bool | None = None
    head_groups: int | None = None
    loss_chunk_tokens: int = 2048
    mlp_chunk_tokens: int = 32768
    shard_logits: bool = True
    collate_once: bool | None = None
    fused_kernels: bool = True
    share_prefixes: bool = True
    ep_size: int = 1
    sequence_parallel: bool = False
    thresholds: Thresholds = field(default=Thresholds(), repr=False)

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise ValueError(f"`strategy` is {self.strategy!r}. Choose one of {', '.join(STRATEGIES)}.")
        for name in ("keep_attention", "collate_once"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"`{name}` is {getattr(self, name)!r}. Give True, False or None.")
        for name in ("shard_logits", "fused_kernels", "share_prefixes", "sequence_parallel"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"`{name}` is {getattr(self, name)!r}. Give True or False.")
        for name in ("head_groups", "loss_chunk_tokens", "mlp_chunk_tokens", "ep_size"):
            value = getattr(self, name)
            if not (type(value) is int and value > 0) and not (name == "head_groups" and value is None):
                raise ValueError(f"`{name}` is {value!r}. Give a positive integer.")

    def fuses(self, device_type: str, size: int, threshold: int) -> bool:
        """Whether work of this size is compiled into fused kernels."""
        return self.fused_kernels and device_type in self.thresholds.fusing_devices and size > threshold


def config_or_default(cp_config: ContextParallelConfig | None) -> ContextParallelConfig:
    """Check the type of a `cp_config` argument, and return it or the default."""
    if not isinstance(cp_config, ContextParallelConfig | None):
        raise TypeError(f"`cp_config` is a {type(cp_config).__name__}. Give a `ContextParallelConfig`.")
    return cp_config or ContextParallelConfig()
