"""The merge of text and media in one call: on rows that hold no memory, if only libraries' code will meet them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced
from hf_cp_trainer.distributed.attendance import expect_every_rank
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.context import active_context
from hf_cp_trainer.media.lazy_rows import LazyRows
from hf_cp_trainer.media.merge_hook import has_merge_hook
from hf_cp_trainer.media.routing import Replicated, RowTable
from hf_cp_trainer.model.introspection import is_custom
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.users_code import UsersCode


class Merge:
    """The rows of one call. `modules` run from the one that was called down to the decoder."""

    def __init__(
        self, parts: ModelParts, modules: list[nn.Module], users: UsersCode, cp: Group, input_ids: Tensor | None
    ) -> None:
        self.parts, self.input_ids, self.has_ended = parts, input_ids, False
        self.table = RowTable(cp, self._on_gather)
        inner = [*modules[1:], *parts.towers().values()]
        is_seen = any(is_custom(x) or has_merge_hook(x) for x in modules) or users.hooks(inner) or _has_unit(inner)
        self.is_lazy = cp.size > 1 and bool(parts.towers()) and not is_seen
        self._embeds_lazily = self.is_lazy and _is_plain(parts.embedding, users)

    @contextmanager
    def embedding_lazily(self) -> Iterator[None]:
        """Make the embedding of the whole rows only note which token each row is of."""
        embedding = self.parts.embedding
        assert embedding is not None

        def embed(*args: Any, **kwargs: Any) -> Any:
            ids = args[0] if len(args) == 1 and not kwargs else None
            is_of_the_rows = ids is not None and self.input_ids is not None and ids.shape == self.input_ids.shape
            if not (is_of_the_rows and self._embeds_lazily) or active_context() or not ids.numel():  # type: ignore[union-attr]
                return call_with_hooks(embedding, *args, **kwargs)
            tokens = args[0].flatten().clone()
            with torch.no_grad():
                sample = call_with_hooks(embedding, tokens[None, :1])
            source = Replicated(self.table.cp, lambda places: call_with_hooks(embedding, tokens[places][None])[0])
            return LazyRows.of(self.table, source, (*args[0].shape, sample.shape[-1]), sample.dtype)

        with calls_replaced(embedding, embed):
            yield

    def _on_gather(self, operation: str) -> None:
        if self.has_ended:
            expect_every_rank(self.table.cp, "Every rank of a CP group must read the sharded media features")
        else:
            warn_once(
                f"The model merges its media with `{operation}`, which does not only move "
                "rows. So every rank holds the whole rows' features or embeddings for a while. That is exact."
            )


def _is_plain(embedding: nn.Module | None, users: UsersCode) -> bool:
    if embedding is None or hasattr(embedding, "neftune_noise_alpha"):  # its noise is scaled by the length that it sees
        return False
    modules = list(embedding.modules())
    return not (users.hooks(modules) or users.replaces(modules) or _has_unit(modules))


def _has_unit(modules: list[nn.Module]) -> bool:
    """An FSDP2 unit's hooks need real tensors, and as many calls on every replica."""
    return any(isinstance(x, FSDPModule) for x in modules)


def merging_by_token() -> AbstractContextManager:
    """A context in which `masked_scatter` moves whole tokens. By element, its backward takes 24 bytes for each."""
    by_element = Tensor.masked_scatter

    def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        same_along_width = (
            type(self) is type(source) is Tensor
            and mask.ndim == self.ndim == 3
            and (mask.shape[2] == 1 or mask.stride(2) == 0)
        )
        if same_along_width and mask.shape[:2] == self.shape[:2] and source.dtype == self.dtype:
            tokens = mask[..., 0].flatten().nonzero()[:, 0]
            if source.numel() == len(tokens) * self.shape[2]:
                return self.flatten(0, 1).index_put((tokens,), source.reshape(-1, self.shape[2])).view_as(self)
        return by_element(self, mask, source)

    return patched(Tensor, "masked_scatter", masked_scatter)
