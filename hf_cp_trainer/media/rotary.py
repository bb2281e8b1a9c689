"""The vision towers' rotary embedding in two passes over memory, where transformers takes seven.

The arithmetic is the same: in fp32, rounded once at the end.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.model.introspection import modeling_files

ROTARY_FUNCTION = "apply_rotary_pos_emb_vision"


@contextmanager
def rotating_in_two_passes(towers: Iterable[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for file in rotary_files(towers):
            stack.enter_context(patched(file, ROTARY_FUNCTION, partial(_apply, vars(file)[ROTARY_FUNCTION])))
        yield


def rotary_files(towers: Iterable[nn.Module]) -> list[ModuleType]:
    """The towers' modeling files that have the function, unless Liger or anyone else has replaced it already."""
    found: dict[ModuleType, Any] = {file: vars(file).get(ROTARY_FUNCTION) for x in towers for file in modeling_files(x)}
    return [file for file, own in found.items() if defining_module(own) == file.__name__ and _rotates_halves(own)]


@cache
def _rotates_halves(original: Callable[..., Any]) -> bool:
    """Try it, because some models pair other channels, or take other arguments, under the same name."""
    draw = partial(torch.randint, -9, 10, generator=torch.Generator().manual_seed(0), device="cpu")
    q, k = draw((2, 5, 3, 48), dtype=torch.bfloat16)  # small whole numbers, so that nothing is rounded
    cos, sin = draw((2, 5, 48), dtype=torch.float32)
    try:
        torch.testing.assert_close(original(q, k, cos, sin), _rotate_both(q, k, cos, sin), rtol=0, atol=0)
    except Exception:
        return False
    return True


def _apply(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or kwargs or len(args) != 4:  # the compiler fuses the original into one pass
        return original(*args, **kwargs)
    q, k, cos, sin = args
    plain = all(type(x) is Tensor for x in args) and not (cos.requires_grad or sin.requires_grad)
    if not plain or not all(x.ndim == 3 and x.shape[::2] == cos.shape == sin.shape for x in (q, k)) or q.shape[2] % 2:
        return original(*args)
    return _rotate_both(*args)


def _rotate_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, (low, high) = cos[:, None].float(), sin[:, None].float().chunk(2, -1)
    low = -low
    return _rotate(q, cos, low, high), _rotate(k, cos, low, high)


# One operator, so that selective checkpointing cannot keep the buffer and skip the writes to it.
@torch.library.custom_op("hf_cp_trainer::rotate", mutates_args=())
def _rotate(x: Tensor, cos: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Scale by `cos`. Then the first half gains `low` times the second, and the second `high` times the first."""
    scaled, half = x * cos, x.shape[-1] // 2
    out = torch.empty_like(scaled, dtype=x.dtype)
    torch.addcmul(scaled[..., :half], x[..., half:], low, out=out[..., :half])
    torch.addcmul(scaled[..., half:], x[..., :half], high, out=out[..., half:])
    return out


def _rotate_back(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    cos, low, high = ctx.saved_tensors
    return _rotate(grad, cos, high, low), None, None, None


_rotate.register_autograd(_rotate_back, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]))
_rotate.register_fake(lambda x, cos, low, high: (x * cos).to(x.dtype))
