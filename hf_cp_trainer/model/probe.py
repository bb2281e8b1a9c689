"""Refusing, before the first update, a model that would not train exactly.

A rank sees only its own tokens, except in attention, convolutions and scans, for which the ranks communicate. So all
else in the decoder must treat each token alone, and learn its position only from `position_ids`.

`probe` tests that on the model itself, and so needs no list of models. It runs in a context where the layers that
communicate treat each token alone too. The decoder as a whole must then pass two tests:

    Poison one token:      a b NaN d   ->   A B NaN D      The NaN reaches no other token.
    Shuffle the tokens:    c a d b     ->   C A D B        With `position_ids` 2 0 3 1, only the order changes.

A NaN also passes through weights that are still zero, where a changed value would not show.

With tensor parallelism, a rank also sees only its own heads and channels. So there is a third test:

    Poison the others' channels:   [a b NaN NaN]   gives the same output as   [a b]
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.fsdp import class_unsharded
from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import (
    BatchNorm,
    buffers_copied,
    forward_hooks,
    hooks_filtered,
    tensor_version,
    tree_leaves,
)
from hf_cp_trainer.distributed.agreement import can_tell_other_ranks
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError, summarize
from hf_cp_trainer.model import tolerances
from hf_cp_trainer.model.introspection import accepts, is_custom, is_library_code, parameters
from hf_cp_trainer.model.parts import ModelParts

Hook = Callable[..., object]
DecoderForward = Callable[..., Tensor | tuple[Tensor, ...]]  # or a `ModelOutput`, which can be indexed like a tuple

# The values of `config.layer_types` that are known to be exact.
EXACT_LAYER_KINDS = frozenset({
    "full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv", "hybrid", "hybrid_sliding",
    "attention", "mamba", "moe", "mlp", "recurrent", "reference_sliding_attention", "indexed_attention",
    "compressed_sparse_attention", "heavily_compressed_attention",
})  # fmt: skip

# The attribute of a layer that tensor parallelism splits. It takes a list, and returns a context for the third test.
AT_FULL_WIDTH = "_at_full_width"

# The probe's batch. Its first sequence is plain, its second has padding on the left, and its third gets the NaN.
PROBE_SEQUENCES = 3
PROBE_TOKENS = 7
_PADDED_SEQUENCE = 1
_NUM_PADDING_TOKENS = 2
_POISONED_SEQUENCE = 2
_POISONED_TOKEN = 3
_SHUFFLE = [4, 0, 6, 2, 5, 1, 3]


def check_model(parts: ModelParts) -> None:
    """Raise `UnsupportedError` for what can be seen without running the model."""
    name = type(parts.outer).__name__
    layer_kinds = getattr(parts.config, "layer_types", None) or ()
    if unknown := sorted(set(layer_kinds) - EXACT_LAYER_KINDS):
        raise UnsupportedError(
            f"{name} has `{unknown[0]}` layers, which context parallelism does not support. {USE_TRAINER}"
        )
    for path, module in parts.layers.named_modules():
        if isinstance(module, BatchNorm):
            raise UnsupportedError(f"{name} has {type(module).__name__} in its decoder, at `{path}`. {USE_TRAINER}")
    for config in getattr(parts.model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            method = config.peft_type.value if config.is_prompt_learning else "activated LoRA"
            raise UnsupportedError(
                f"PEFT's {method} depends on the tokens' places, and context parallelism does not support prompt "
                "tuning, prefix tuning or their relatives. Use LoRA, or `transformers.Trainer`."
            )


def probe(parts: ModelParts, forward: DecoderForward, device: torch.device, hooks: Container[Hook]) -> bool:
    """Run the decoder on a few tokens, and raise `UnsupportedError` if it fails the tests above.

    The caller must have made the layers that communicate treat each token alone.

    Args:
        parts: The model.
        forward: The decoder's own `forward`.
        device: Where it runs.
        hooks: Those of the user's hooks that should run. The others would count or log the probe's tokens.

    Returns:
        Whether the positions that the model uses when it gets no `position_ids` skip padding.
    """
    name = type(parts.decoder).__name__
    tracker = _ModuleTracker()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), _prepare_modules(parts.decoder, hooks, tracker):
        try:
            _check_split_layers(parts, forward, device, tracker)
            outputs = _run_probe(parts, forward, device)
        except UnsupportedError:
            raise
        except Exception as error:
            if not can_tell_other_ranks(error):
                raise
            culprit = tracker.running[-1] if tracker.running else name
            raise UnsupportedError(
                f"{culprit} does not run with transformers' attention and mask interfaces, "
                f"which context parallelism needs ({type(error).__name__}: {error}). {USE_TRAINER}"
            ) from error

    if not outputs.expected.isfinite().all():
        raise UnsupportedError(
            f"{name} gives NaN or infinite values for plain text. Check that its weights are loaded."
        )
    if any(x.isnan().any(-1).sum() > 1 for x in outputs.poisoned):
        where = f" before or in {tracker.first_to_spread_nan}" if tracker.first_to_spread_nan else ""
        raise UnsupportedError(
            f"{name} mixes tokens{where} in a way that context parallelism does not exchange. "
            f"It supports attention, short convolutions, Mamba and delta-rule layers. {USE_TRAINER}"
        )
    error_counting_padding = outputs.error_of(outputs.counting_padding)
    error_skipping_padding = outputs.error_of(outputs.skipping_padding)
    limit = tolerances.SHUFFLED_TOKENS.limit(device, parts.decoder.parameters())
    if not min(error_counting_padding, error_skipping_padding) <= limit:  # a NaN fails too
        raise UnsupportedError(
            f"{name} takes a token's place or neighbours from something other than `position_ids`, and a rank holds "
            f"only a part of the sequence. {USE_TRAINER}"
        )
    # The two errors are close for a model whose output does not depend on the choice, so ask for a clear difference.
    return error_skipping_padding * 4 < error_counting_padding


def _check_split_layers(
    parts: ModelParts, forward: DecoderForward, device: torch.device, tracker: "_ModuleTracker"
) -> None:
    """Refuse a model whose layers give another result on a rank's channels alone than at their full width."""
    split = [vars(module)[AT_FULL_WIDTH] for module in parts.layers.modules() if AT_FULL_WIDTH in vars(module)]
    if not split:
        return
    ids = _probe_ids(parts, device)
    run = partial(_run_decoder, forward, ids, torch.ones_like(ids))
    failed: list[str] = []
    with ExitStack() as stack:
        for at_full_width in split:
            stack.enter_context(at_full_width(failed))
        expected = run()
    tracker.first_to_spread_nan = None

    def refusal(reason: str) -> UnsupportedError:
        name = class_unsharded(parts.outer).__name__
        return UnsupportedError(
            f"The `tp_plan` of {name} splits a layer that needs all of its heads or channels: {reason}. "
            "Leave `--tp` or `tp_size` out, or delete that layer's entries from `model.tp_plan`."
        )

    try:
        output = run()
    except Exception as error:
        if not can_tell_other_ranks(error):
            raise
        culprit = tracker.running[-1] if tracker.running else "the decoder"
        raise refusal(f"{culprit} fails on a part of them ({summarize(error)})") from error
    distance = float(((output - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())
    limit = tolerances.SHUFFLED_TOKENS.limit(device, parts.decoder.parameters())
    if output.isfinite().all() and not distance <= limit:  # `probe` reports weights that give NaN by themselves
        raise refusal(f"`{failed[0]}` mixes them" if failed else "the decoder gives another result without them")


@dataclass(frozen=True)
class _ProbeOutputs:
    """The decoder's `[batch, length, hidden]` outputs in the probe's runs.

    Args:
        expected: With the model's default positions, shuffled afterwards.
        counting_padding: For shuffled tokens, with positions that count the padding.
        skipping_padding: For shuffled tokens, with positions that start after the padding.
        poisoned: Of the runs in which one token's embedding was NaN.
        is_compared: `[batch - 1, length]`: the shuffled tokens that are not padding, without the poisoned sequence.
    """

    expected: Tensor
    counting_padding: Tensor
    skipping_padding: Tensor
    poisoned: list[Tensor]
    is_compared: Tensor

    def error_of(self, output: Tensor) -> float:
        """Return the mean over the compared tokens of the relative distance from `expected`."""
        expected = self.expected[:_POISONED_SEQUENCE]
        errors = (output[:_POISONED_SEQUENCE] - expected).norm(dim=-1) / expected.norm(dim=-1)
        return float(errors[self.is_compared].mean())


def _run_probe(parts: ModelParts, forward: DecoderForward, device: torch.device) -> _ProbeOutputs:
    """Run the decoder three times, and once more in training mode if it has modules of the user's."""
    indices = torch.arange(PROBE_TOKENS, device=device)
    ids = _probe_ids(parts, device)
    mask = torch.ones_like(ids)
    mask[_PADDED_SEQUENCE, :_NUM_PADDING_TOKENS] = 0
    positions_counting_padding = indices.repeat(PROBE_SEQUENCES, 1)
    positions_skipping_padding = torch.stack([indices, (indices - _NUM_PADDING_TOKENS).clamp(min=0), indices])

    def run_shuffled(positions: Tensor) -> Tensor:
        return _run_decoder(forward, ids[:, _SHUFFLE], mask[:, _SHUFFLE], position_ids=positions[:, _SHUFFLE])

    expected = _run_decoder(forward, ids, mask)[:, _SHUFFLE]
    counting_padding = run_shuffled(positions_counting_padding)
    with _token_embedding(parts).register_forward_hook(_poison_one_token), ExitStack() as stack:
        skipping_padding = run_shuffled(positions_skipping_padding)
        poisoned = [skipping_padding]
        if custom_modules := list(filter(is_custom, parts.decoder.modules())):
            for module in custom_modules:  # they may mix tokens only in training
                stack.enter_context(patched(module, "training", True))
                stack.enter_context(buffers_copied(module))
            poisoned.append(_run_decoder(forward, ids, mask, position_ids=positions_skipping_padding))
    is_compared = mask[:_POISONED_SEQUENCE, _SHUFFLE].bool()
    return _ProbeOutputs(expected, counting_padding, skipping_padding, poisoned, is_compared)


def _probe_ids(parts: ModelParts, device: torch.device) -> Tensor:
    indices = torch.arange(PROBE_TOKENS, device=device)
    ids: Tensor = (indices * 5 + 11) % parts.config.vocab_size
    return ids.repeat(PROBE_SEQUENCES, 1)


def _run_decoder(forward: DecoderForward, ids: Tensor, mask: Tensor, **others: Tensor) -> Tensor:
    """Call the decoder with the arguments that it takes, and return its hidden states in fp32."""
    arguments: dict[str, object] = {"input_ids": ids, "attention_mask": mask, "use_cache": False, **others}
    if "logits_to_keep" in parameters(forward):
        arguments["logits_to_keep"] = None
    output = forward(**{key: value for key, value in arguments.items() if accepts(forward, key)})
    hidden_states = output if isinstance(output, Tensor) else output[0]
    return hidden_states.float()


def _token_embedding(parts: ModelParts) -> nn.Module:
    """Return the decoder's embedding, or its first `nn.Embedding` if it names none."""
    return parts.embedding or next(module for module in parts.decoder.modules() if isinstance(module, nn.Embedding))


def _poison_one_token(module: nn.Module, args: tuple, embeddings: Tensor) -> Tensor:
    embeddings = embeddings.clone()
    embeddings[_POISONED_SEQUENCE, _POISONED_TOKEN] = torch.nan
    return embeddings


@dataclass
class _ModuleTracker:
    """Forward hooks that follow the probe through the decoder, so that a refusal can name the module at fault.

    Args:
        running: The names of the modules that are being called, from the outermost.
        first_to_spread_nan: The name of the first module whose output had NaN in several tokens.
    """

    running: list[str] = field(default_factory=list)
    first_to_spread_nan: str | None = None

    def enter(self, name: str, module: nn.Module, args: tuple) -> None:
        self.running.append(name)

    def leave(self, module: nn.Module, args: tuple, output: object) -> None:
        name = self.running.pop()
        if self.first_to_spread_nan is None and any(map(_has_nan_in_several_tokens, tree_leaves(output))):
            self.first_to_spread_nan = name


def _has_nan_in_several_tokens(x: object) -> bool:
    """Whether a module's output has NaN at several tokens. Its token axis is recognized by its length."""
    if not (isinstance(x, Tensor) and x.shape[:1] == (PROBE_SEQUENCES,) and PROBE_TOKENS in x.shape[1:]):
        return False
    token_axis = x.shape.index(PROBE_TOKENS, 1)
    has_nan = x.isnan().movedim(token_axis, 0).reshape(PROBE_TOKENS, -1).any(1)
    return bool(has_nan.sum() > 1)


@contextmanager
def _prepare_modules(decoder: nn.Module, hooks: Container[Hook], tracker: _ModuleTracker) -> Iterator[None]:
    """Put the decoder in evaluation mode, with the tracker's hooks, the libraries' hooks, and `hooks`."""

    def should_run(hook: Hook) -> bool:
        return _is_part_of_the_model(hook) or hook in hooks

    with ExitStack() as stack:
        for path, module in decoder.named_modules():
            name = f"{type(module).__name__} (`{path}`)"
            stack.enter_context(hooks_filtered(module, forward_hooks(module), should_run))
            stack.enter_context(patched(module, "training", False))
            stack.enter_context(module.register_forward_pre_hook(partial(tracker.enter, name)))
            stack.enter_context(module.register_forward_hook(tracker.leave))
        yield


def _is_part_of_the_model(hook: Hook) -> bool:
    """Whether a hook is a library's, or one of ours that completes a split layer."""
    return is_library_code(hook) or defining_module(hook).startswith("hf_cp_trainer.layers.")


@contextmanager
def changing_hooks(modules: Iterable[nn.Module]) -> Iterator[list[Hook]]:
    """Watch the user's forward hooks on `modules`, and yield a list that collects those that change values.

    A hook that returns something, or changes a tensor in place, is a part of the model. Any other only observes it.
    """
    changing: list[Hook] = []

    def run_and_watch(hook: Hook, *args: object) -> object:
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor) and not x.is_inference()]
        versions = list(map(tensor_version, tensors))
        result = hook(*args)
        if result is not None or versions != list(map(tensor_version, tensors)):
            changing.append(hook)
        return result

    def restore(table: dict[int, Hook], key: int, hook: Hook) -> None:
        if key in table:  # a hook may remove itself
            table[key] = hook

    tables = [table for module in modules for table in forward_hooks(module).values()]
    with ExitStack() as stack:
        for table in tables:
            users_hooks = {key: hook for key, hook in table.items() if not _is_part_of_the_model(hook)}
            for key, hook in users_hooks.items():
                table[key] = partial(run_and_watch, hook)
                stack.callback(restore, table, key, hook)
        yield changing
