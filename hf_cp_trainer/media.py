"""Sharing the towers' work: each rank encodes a run of the media items, and all get the features."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from . import upstream
from .anatomy import Anatomy, is_custom, is_library_code, named, parameters
from .errors import together
from .families import Items
from .mesh import logger
from .session import Session
from .tower_kernels import is_batch_norm, merging_by_token

METHODS = ("get_image_features", "get_video_features", "get_audio_features")


def balance(costs: Sequence[int], ranks: int) -> list[int]:
    """Cut items into `ranks` runs of nearly equal cost. Rank r gets `edges[r]:edges[r + 1]`, which may be empty."""
    middles = [2 * end - cost for cost, end in zip(costs, accumulate(costs), strict=True)]
    total = 2 * sum(costs)
    return [sum(middle * ranks < total * rank for middle in middles) for rank in range(ranks)] + [len(costs)]


class Towers:
    """The towers of one model, for one call."""

    def __init__(self, anatomy: Anatomy, session: Session, input_ids: Tensor | None) -> None:
        self.anatomy, self.session, self.input_ids = anatomy, session, input_ids
        self.features: list[Tensor] = []  # whole-row tensors made here, which the cut may free
        self._encoding = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        with ExitStack() as stack:
            if towers := self.anatomy.towers():
                stack.enter_context(merging_by_token())
            for tower in towers.values():
                if isinstance(tower, PreTrainedModel) and not any(p.requires_grad for p in tower.parameters()):
                    stack.enter_context(upstream.patched(tower, "forward", partial(_frozen, tower.forward)))
            for name in METHODS:  # the innermost model with the method does the work; outer ones pass the call on
                if owners := [module for module in self.anatomy.chain if hasattr(type(module), name)]:
                    method = partial(self._encode, name, getattr(owners[-1], name))
                    stack.enter_context(upstream.patched(owners[-1], name, method))
            yield

    def _encode(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._encoding:  # a video method that calls the image method
            return method(*args, **kwargs)
        with upstream.patched(self, "_encoding", True):
            arguments = named(method, args, kwargs)
            items = self._items(name, method, arguments) if arguments and self.session.mesh.cp.size > 1 else None
            output = self._share(method, arguments, items) if arguments and items else method(*args, **kwargs)
        if name == "get_audio_features" and name in self.anatomy.family.towers:
            self._check_audio(output)
        return output

    def _items(self, name: str, method: Callable[..., Any], arguments: Mapping[str, Any]) -> Items | None:
        """Return the items to share, or `None` if the tower must run whole on every rank."""
        split, kind = self.anatomy.family.towers.get(name), name.split("_")[1]
        towers = [tower for path, tower in self.anatomy.towers().items() if ("audio" in path) == (kind == "audio")]
        if any(is_batch_norm(module) and module.training for t in towers for module in t.modules()):
            reason = "BatchNorm makes its items depend on each other"
        elif split is None:
            reason = "no `register_family` says how its input splits"
        elif upstream.origin(split).startswith(f"{__package__}.") and (
            not is_library_code(method) or any(is_custom(module) for tower in towers for module in tower.modules())
        ):
            reason = "a part of it is your own code, and no `register_family` of yours says that its items stay apart"
        else:
            items = split(arguments)
            if len(items.costs) < 2:
                return None
            own = {key for key in arguments if key in parameters(method) or key.startswith(f"{kind}_")}
            if not (left := [key for key in own - items.take(0, 1).keys() if isinstance(arguments[key], Tensor)]):
                return items
            reason = f"its family does not say how `{left[0]}` splits"
        logger.warning_once(  # type: ignore[attr-defined]
            f"The {kind} tower of {type(self.anatomy.outer).__name__} runs whole on every rank, because {reason}. "
            "That is exact, but it saves no time or memory there."
        )
        return None

    def _share(self, method: Callable[..., Any], arguments: Mapping[str, Any], items: Items) -> Any:
        cp, costs = self.session.mesh.cp, list(items.costs)
        edges = balance(costs, cp.size)
        shares = [sum(costs[edges[rank] : edges[rank + 1]]) for rank in range(cp.size)]
        start, stop = edges[cp.rank : cp.rank + 2]
        if idle := start == stop:  # encode the cheapest item and discard it, so that backward is the same everywhere
            start = costs.index(min(costs))
            stop = start + 1
        with together(cp), self.session.own_randomness(self.anatomy.model.training):
            output = method(**{**arguments, **items.take(start, stop)})

        def gather(features: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
            x = features if isinstance(features, Tensor) else torch.cat(list(features))
            if items.proportional:
                counts = [share * len(x) // sum(costs[start:stop]) for share in shares]
            else:
                counts = cp.gather_ints(0 if idle else len(x))
            parts = cp.all_gather_rows(x[: counts[cp.rank]], counts)
            parts = [torch.cat(parts)] if isinstance(features, Tensor) else parts
            self.features += parts
            return parts[0] if isinstance(features, Tensor) else tuple(parts)

        whole = {}  # other fields, such as hidden states, cover only this rank's items and are left out
        for field in items.outputs:
            if (value := getattr(output, field, None)) is not None:
                whole[field] = [gather(layer) for layer in value] if field == "deepstack_features" else gather(value)
        result = type(output)()
        for field, value in whole.items():
            result[field] = value
        return result

    def _check_audio(self, output: Any) -> None:
        """Some models scatter audio features without counting them."""
        features = output.get("last_hidden_state") if output.get("pooler_output") is None else None
        token = getattr(self.anatomy.outer.config, "audio_token_id", None)
        if features is not None and features.ndim == 2 and token is not None and self.input_ids is not None:
            if (count := int((self.input_ids == token).sum())) != len(features):
                raise ValueError(
                    f"Audio features and audio tokens do not match, tokens: {count}, features: {len(features)}. "
                    "Check that the row was not truncated."
                )


def _frozen(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a frozen tower without autograd. Checkpointing would make it keep activations that nothing needs."""
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in upstream.tree_leaves((args, kwargs)))
    with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
