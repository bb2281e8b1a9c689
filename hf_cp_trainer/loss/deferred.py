"""The decoder's output and the logits, as tensors that are never gathered unless the model really needs them.

The rest of the model sees whole-row shapes. Scaling, capping and casting are applied to the shard, or noted for the
chunked loss to apply. Any other operation gathers the real tensor first, so no model can get a wrong value.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.torch import call_with_hooks, plain_tensor_functions, tree_map_only
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.context import ShardContext

Transform = Callable[[Tensor], Tensor]
METADATA = frozenset(
    {"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "size", "dim", "is_floating_point"}
)
ELEMENTWISE = frozenset({
    "mul", "__mul__", "__rmul__", "div", "__truediv__", "add", "__add__", "tanh", "sigmoid", "float", "to",
    "contiguous",
})  # fmt: skip


class Deferred(Tensor):
    context: ShardContext
    local: Tensor  # [rows, local tokens, hidden]
    head: nn.Module | None  # for logits: what turns `local` into them, before `steps`
    steps: tuple[Transform, ...]
    whole: Tensor | None
    on_gather: Callable[[], None]

    @classmethod
    def of(cls, context: ShardContext, local: Tensor, on_gather: Callable[[], None]) -> "Deferred":
        return cls._make(context, local, None, (), local[:0], on_gather)

    @classmethod
    def _make(
        cls, context: ShardContext, local: Tensor, head: Any, steps: tuple[Transform, ...], like: Tensor, on_gather: Any
    ) -> Any:
        shape = (context.layout.rows, context.layout.length, like.shape[-1])
        self = _Placeholder.apply(local, shape, like.dtype).as_subclass(cls)
        vars(self).update(context=context, local=local, head=head, steps=steps, whole=None, on_gather=on_gather)
        return self

    def through(self, head: nn.Module, width: int) -> "Deferred":
        return self._make(self.context, self.local, head, (), self.local.new_empty(0, width), self.on_gather)

    def resolve(self) -> Tensor:
        if self.whole is None:
            self.on_gather()
            with torch.set_grad_enabled(self.requires_grad or torch.is_grad_enabled()):
                whole = self.context.gather(self.local)
                if self.head is not None:
                    whole = call_with_hooks(self.head, whole)
                for step in self.steps:
                    whole = step(whole)
            self.whole = whole
        return self.whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, self = kwargs or {}, args[0] if args else None
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if isinstance(self, cls) and self.whole is None:
            if name in METADATA:
                with plain_tensor_functions():
                    return func(*args, **kwargs)
            if name == "__getitem__" and _keeps_all(args[1], self.shape):
                return self
            if name in ELEMENTWISE and not any(isinstance(x, Tensor) for x in (*args[1:], *kwargs.values())):
                return self._then(lambda x: func(x, *args[1:], **kwargs))
        args, kwargs = tree_map_only(cls, cls.resolve, (args, kwargs))
        return func(*args, **kwargs)

    def _then(self, step: Transform) -> "Deferred":
        like = step(torch.empty(0, self.shape[-1], dtype=self.dtype, device=self.device))
        if self.head is None:
            return self._make(self.context, step(self.local), None, (), like, self.on_gather)
        return self._make(self.context, self.local, self.head, (*self.steps, step), like, self.on_gather)


def _keeps_all(index: Any, shape: torch.Size) -> bool:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(isinstance(part, slice) or part is Ellipsis for part in parts):
        return False
    with plain_tensor_functions():
        return torch.empty(shape, device="meta")[index].shape == shape


class _Placeholder(torch.autograd.Function):
    """Code that reads the tensor without going through torch's functions gets NaN, and an error in backward."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return local.new_full((), torch.nan, dtype=dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise UnsupportedError(
            "The model gives its hidden states or logits straight to a custom autograd function. Override "
            "`compute_loss` to return `model(**inputs).loss`, which gathers them first."
        )
