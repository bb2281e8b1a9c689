"""Refusing, before the first update, what would not be exact.

Exactness rests on one fact: apart from attention, convolutions and scans, which we exchange, the decoder treats each
token alone and learns its place only from `position_ids`. `probe` tests that on the model itself.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import (
    BatchNorm,
    buffers_copied,
    forward_hooks,
    hooks_filtered,
    tensor_version,
    tree_leaves,
)
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError, is_shareable
from hf_cp_trainer.model.introspection import accepts, is_custom, is_library_code, parameters
from hf_cp_trainer.model.parts import ModelParts

EXACT_LAYER_KINDS = frozenset({
    "full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv", "hybrid", "hybrid_sliding",
    "attention", "mamba", "moe", "mlp", "recurrent", "reference_sliding_attention", "indexed_attention",
    "compressed_sparse_attention", "heavily_compressed_attention",
})  # fmt: skip
PROBE_ROWS, PROBE_TOKENS, PADDING, POISONED = 3, 7, 2, 3
SHUFFLE = [4, 0, 6, 2, 5, 1, 3]


def check_model(parts: ModelParts) -> None:
    """Refuse what can be seen without running the model."""
    name = type(parts.outer).__name__
    if unknown := sorted(set(getattr(parts.config, "layer_types", None) or ()) - EXACT_LAYER_KINDS):
        raise UnsupportedError(
            f"{name} has `{unknown[0]}` layers, which context parallelism does not support. {USE_TRAINER}"
        )
    for path, module in parts.layers.named_modules():
        if isinstance(module, BatchNorm):
            raise UnsupportedError(f"{name} has {type(module).__name__} in its decoder, at `{path}`. {USE_TRAINER}")
    for config in getattr(parts.model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            kind = config.peft_type.value if config.is_prompt_learning else "activated LoRA"
            raise UnsupportedError(
                f"PEFT's {kind} depends on the tokens' places, and context parallelism does not support prompt "
                "tuning, prefix tuning or their relatives. Use LoRA, or `transformers.Trainer`."
            )


def probe(parts: ModelParts, forward: Callable[..., Any], device: torch.device, hooks: Container[Callable]) -> bool:
    """Run the decoder on a few tokens, in a context that makes the exchanged layers token-local.

    A NaN in one token must reach no other, even through weights that are still zero. Shuffling the tokens along with
    their positions must only shuffle the output. Return whether the model's own default positions skip padding.

    Of the user's hooks only `hooks` run, since the others would count or log the probe's tokens.
    """
    decoder, name = parts.decoder, type(parts.decoder).__name__
    index = torch.arange(PROBE_TOKENS, device=device)
    ids = ((index * 5 + 11) % parts.config.vocab_size).repeat(PROBE_ROWS, 1)
    mask = torch.ones_like(ids)
    mask[1, :PADDING] = 0
    positions = torch.stack([index, (index - PADDING).clamp(min=0), index])
    running: list[str] = []
    spreaders: list[str] = []

    def run(ids: Tensor, mask: Tensor, **more: Any) -> Tensor:
        arguments = {"input_ids": ids, "attention_mask": mask, "use_cache": False, **more}
        arguments |= dict.fromkeys({"logits_to_keep"} & parameters(forward).keys())
        output = forward(**{key: value for key, value in arguments.items() if accepts(forward, key)})
        return (output if isinstance(output, Tensor) else output[0]).float()

    def poison(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        output = output.clone()
        output[2, POISONED] = torch.nan
        return output

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        label = running.pop()
        for x in tree_leaves(output):
            if isinstance(x, Tensor) and x.shape[:1] == (PROBE_ROWS,) and PROBE_TOKENS in x.shape[1:] and not spreaders:
                hit = x.isnan().movedim(x.shape.index(PROBE_TOKENS, 1), 0).reshape(PROBE_TOKENS, -1).any(1)
                spreaders.extend([label] * bool(hit.sum() > 1))

    def runs(hook: Callable) -> bool:
        return is_library_code(hook) or hook in hooks

    with ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for path, module in decoder.named_modules():
            stack.enter_context(hooks_filtered(module, forward_hooks(module), runs))
            stack.enter_context(patched(module, "training", False))
            label = f"{type(module).__name__} (`{path}`)"
            stack.enter_context(module.register_forward_pre_hook(lambda *_, label=label: running.append(label)))
            stack.enter_context(module.register_forward_hook(leave))
        try:
            own = run(ids, mask)[:, SHUFFLE]
            by_index = run(ids[:, SHUFFLE], mask[:, SHUFFLE], position_ids=index[SHUFFLE].repeat(PROBE_ROWS, 1))
            with _first_table(parts).register_forward_hook(poison):
                by_count = run(ids[:, SHUFFLE], mask[:, SHUFFLE], position_ids=positions[:, SHUFFLE])
                poisoned = [by_count]
                if custom := list(filter(is_custom, decoder.modules())):
                    for module in custom:  # which may mix tokens only in training
                        stack.enter_context(patched(module, "training", True))
                        stack.enter_context(buffers_copied(module))
                    poisoned.append(run(ids, mask, position_ids=positions))
        except UnsupportedError:
            raise
        except Exception as error:
            if not is_shareable(error):
                raise
            raise UnsupportedError(
                f"{running[-1] if running else name} does not run with transformers' attention and mask interfaces, "
                f"which context parallelism needs ({type(error).__name__}: {error}). {USE_TRAINER}"
            ) from error

    if not own.isfinite().all():
        raise UnsupportedError(
            f"{name} gives NaN or infinite values for plain text. Check that its weights are loaded."
        )
    if any(x.isnan().any(-1).sum() > 1 for x in poisoned):
        raise UnsupportedError(
            f"{name} mixes tokens{' before or in ' + spreaders[0] if spreaders else ''} in a way that context "
            "parallelism does not exchange. It supports attention, short convolutions, Mamba and delta-rule layers. "
            + USE_TRAINER
        )
    real = mask[:2, SHUFFLE].bool()
    errors = [((x[:2] - own[:2]).norm(dim=-1) / own[:2].norm(dim=-1))[real].mean() for x in (by_index, by_count)]
    coarse = torch.is_autocast_enabled(device.type) or any(p.element_size() < 4 for p in decoder.parameters())
    if not min(errors) <= (3e-2 if coarse else 1e-4):
        raise UnsupportedError(
            f"{name} takes a token's place or neighbours from something other than `position_ids`, and a rank holds "
            f"only a part of the row. {USE_TRAINER}"
        )
    return bool(errors[1] * 4 < errors[0])


def _first_table(parts: ModelParts) -> nn.Module:
    return parts.embedding or next(module for module in parts.decoder.modules() if isinstance(module, nn.Embedding))


@contextmanager
def changing_hooks(modules: Iterable[nn.Module]) -> Iterator[list[Callable]]:
    """Collect the user's hooks on `modules` that change what they are shown. They are a part of the model."""
    found: list[Callable] = []

    def watched(hook: Callable, *args: Any) -> Any:
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor) and not x.is_inference()]
        before, result = list(map(tensor_version, tensors)), hook(*args)
        if result is not None or before != list(map(tensor_version, tensors)):
            found.append(hook)
        return result

    every = [hooks for module in modules for hooks in forward_hooks(module).values()]
    own = [(hooks, key, hook) for hooks in every for key, hook in hooks.items() if not is_library_code(hook)]
    for hooks, key, hook in own:
        hooks[key] = partial(watched, hook)
    try:
        yield found
    finally:
        for hooks, key, hook in own:
            if key in hooks:
                hooks[key] = hook
