"""The merge of text and media in one call: whether it runs on lazy tensors, and the patches that it needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced
from hf_cp_trainer.distributed.attendance import expect_every_rank
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.context import active_context
from hf_cp_trainer.media.lazy_embeddings import LazyEmbeddings
from hf_cp_trainer.media.merge_hook import has_merge_hook
from hf_cp_trainer.media.vectors import ReplicatedVectors, VectorTable
from hf_cp_trainer.model.introspection import is_custom
from hf_cp_trainer.model.parts import ModelParts, vocabulary
from hf_cp_trainer.model.users_code import UsersCode
from hf_cp_trainer.plan.batch import check_range


class Merge:
    """The embeddings and features of one call, up to the decoder.

    Args:
        parts: The model.
        modules: From the one that was called down to the decoder.
        users: Where any rank has code of the user's.
        cp: The ranks.
        input_ids: The batch's, if it has any.
        has_common_prefixes: The decoder may need only some of the tokens, even on one rank.

    Attributes:
        table: The ids of the embeddings and features.
        is_lazy: Whether the features are lazy tensors. They are if only the libraries' code will see them.
        has_ended: Set once the decoder has fetched its inputs.
    """

    def __init__(
        self,
        parts: ModelParts,
        modules: list[nn.Module],
        users: UsersCode,
        cp: Group,
        input_ids: Tensor | None,
        has_common_prefixes: bool,
    ) -> None:
        self.parts = parts
        self.input_ids = input_ids
        self.table = VectorTable(cp, self._on_gather)
        self.has_ended = False

        towers = parts.towers()
        inner_modules = [*modules[1:], *towers.values()]
        has_custom_merge = any(is_custom(module) or has_merge_hook(module) for module in modules)
        needs_values = has_custom_merge or users.hooks_any(inner_modules) or _has_fsdp_unit(inner_modules)
        self.is_lazy = (cp.size > 1 or has_common_prefixes) and bool(towers) and not needs_values
        self._embeds_lazily = self.is_lazy and _can_embed_later(parts.embedding, users)

    @contextmanager
    def embedding_lazily(self) -> Iterator[None]:
        """Make the embedding return a lazy tensor for the batch's tokens. Each rank later embeds only its own."""
        embedding = self.parts.embedding
        assert embedding is not None

        def embed(*args: Tensor, **kwargs: object) -> Tensor:
            if len(args) == 1 and not kwargs and self._should_defer(args[0]):
                return self._lazy_embeddings(embedding, args[0])
            return call_with_hooks(embedding, *args, **kwargs)

        with calls_replaced(embedding, embed):
            yield

    def _should_defer(self, ids: Tensor | None) -> bool:
        """Whether to embed these tokens lazily: they have the batch's shape, and are not the decoder's own shard."""
        if ids is None or self.input_ids is None or ids.shape != self.input_ids.shape:
            return False
        return self._embeds_lazily and not active_context() and ids.numel() > 0

    def _lazy_embeddings(self, embedding: nn.Module, ids: Tensor) -> Tensor:
        """Return `embedding(ids)` as a lazy tensor, in which equal tokens have the same vector's id.

        One token is embedded now, to learn the width and the dtype.
        """
        host_ids = ids.cpu()
        vocabulary_size = max(vocabulary(embedding), int(host_ids.max()) + 1)  # some have more tokens than one table
        check_range("input_ids", host_ids, vocabulary_size)
        with torch.no_grad():
            first = call_with_hooks(embedding, ids[:1, :1])

        def embed(tokens: Tensor) -> Tensor:
            return call_with_hooks(embedding, tokens[None])[0]

        source = ReplicatedVectors(self.table.cp, embed)
        return LazyEmbeddings.of(self.table, source, (vocabulary_size, first.shape[-1]), first.dtype)[host_ids]

    def _on_gather(self, operation: str) -> None:
        """Warn of a gather during the merge. After it the user's code reads the features, perhaps on one rank alone."""
        if self.has_ended:
            expect_every_rank(self.table.cp, "Every rank of a CP group must read the sharded media features")
        elif self.table.cp.size > 1:
            warn_once(
                f"The model merges its media with `{operation}`, which does more than move vectors. "
                "So every rank holds the full sequences' features or embeddings for a while. That is exact."
            )


def _can_embed_later(embedding: nn.Module | None, users: UsersCode) -> bool:
    """Whether it makes no difference if the embedding is called later, and for only some of the tokens."""
    if embedding is None or hasattr(embedding, "neftune_noise_alpha"):  # NEFTune scales its noise by the length
        return False
    modules = list(embedding.modules())
    return not (users.hooks_any(modules) or users.replaces_any(modules) or _has_fsdp_unit(modules))


def _has_fsdp_unit(modules: list[nn.Module]) -> bool:
    """Whether one is an FSDP2 unit. Its hooks need ordinary tensors, and equally many calls on every replica."""
    return any(isinstance(module, FSDPModule) for module in modules)


def merging_by_token() -> AbstractContextManager:
    """Make `masked_scatter` on ordinary tensors move complete vectors, where its mask allows that.

    It otherwise works element by element, and its backward then takes 24 bytes for each element.
    """
    by_element = Tensor.masked_scatter

    def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        if _masks_complete_vectors(self, mask, source):
            width = self.shape[2]
            tokens = mask[..., 0].flatten().nonzero()[:, 0]
            if source.numel() == len(tokens) * width:
                return self.flatten(0, 1).index_put((tokens,), source.reshape(-1, width)).view_as(self)
        return by_element(self, mask, source)

    return patched(Tensor, "masked_scatter", masked_scatter)


def _masks_complete_vectors(target: Tensor, mask: Tensor, source: Tensor) -> bool:
    """Whether the target is an ordinary `[batch, length, width]`, and the mask has one flag for each token."""
    if type(target) is not Tensor or type(source) is not Tensor or target.ndim != 3 or mask.ndim != 3:
        return False
    is_broadcast = mask.shape[2] == 1 or mask.stride(2) == 0
    return is_broadcast and mask.shape[:2] == target.shape[:2] and source.dtype == target.dtype
