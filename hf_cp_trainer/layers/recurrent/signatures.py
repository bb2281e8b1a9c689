"""The scan functions of transformers, and how each of their arguments is split by heads."""

from collections.abc import Callable
from dataclasses import dataclass

from hf_cp_trainer.layers.recurrent.ssd import ssd_scan


@dataclass(frozen=True, kw_only=True)
class Scan:
    """The signature of a scan function. Arguments are given by their names.

    Args:
        positional: The arguments that may be passed by position, in order.
        value: The argument that the output is shaped like, and linear in.
        per_token: The tensors of shape `[batch, length, heads or groups, ...]`.
        per_head: The tensors of shape `[heads, ...]`.
        shared: The tensors of shape `[batch, length, ...]`, which all heads share.
        tokens_last: The token axis is the last one, not the second.
        returns_state: The function returns its output and a final state.
        initial_state: The argument that takes the state to continue from, if there is one.
        final_state_flag: The argument that makes the function also return its final state.
        boundaries: The argument that tells a fused kernel where documents start: `cu_seqlens` or `seq_idx`.
        package: The package whose fused kernel transformers runs, if it is installed.
        fallback: Our own fast form, for a GPU without that package. It also takes the context, first.
    """

    positional: tuple[str, ...]
    value: str
    per_token: tuple[str, ...]
    per_head: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    tokens_last: bool = False
    returns_state: bool = False
    initial_state: str | None = None
    final_state_flag: str | None = None
    boundaries: str | None = None
    package: str | None = None
    fallback: Callable[..., object] | None = None

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return *self.per_token, *self.per_head, *self.shared


_DELTA_RULE = Scan(
    positional=("query", "key", "value", "g", "beta"),
    value="value",
    per_token=("query", "key", "value", "g", "beta"),
    returns_state=True,
    initial_state="initial_state",
    final_state_flag="output_final_state",
    boundaries="cu_seqlens",
    package="fla",
)

# By the name of the function, in a modeling file or in a module's class.
SCANS = {
    "mamba2_chunk_scan": Scan(
        positional=("hidden_states", "dt", "A", "B", "C"),
        value="hidden_states",
        per_token=("hidden_states", "dt", "B", "C", "z"),
        per_head=("A", "D", "dt_bias"),
        initial_state="initial_states",
        final_state_flag="return_final_states",
        boundaries="seq_idx",
        package="mamba_ssm",
        fallback=ssd_scan,
    ),
    "mamba_selective_scan": Scan(
        positional=("hidden_states", "dt", "A", "B", "C"),
        value="hidden_states",
        per_token=("hidden_states", "dt", "z"),
        per_head=("A", "D", "delta_bias"),
        shared=("B", "C"),
        tokens_last=True,
        package="mamba_ssm",
    ),
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "_rnn_scan": Scan(
        positional=("hidden_states", "recurrent_gate", "reset"),
        value="hidden_states",
        per_token=("hidden_states", "recurrent_gate"),
        shared=("reset",),
        returns_state=True,
    ),
}
