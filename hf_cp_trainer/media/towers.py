"""Sharing the towers' work: each rank encodes a run of the media items, and all get the features."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import BatchNorm, tree_leaves
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.model.families import Items
from hf_cp_trainer.model.introspection import is_custom, is_library_code, named, parameters, trainable
from hf_cp_trainer.model.parts import ModelParts

METHODS = ("get_image_features", "get_video_features", "get_audio_features")


def balance(costs: Sequence[int], ranks: int) -> list[int]:
    """Cut items into `ranks` runs of nearly equal cost. Rank r gets `edges[r]:edges[r + 1]`, which may be empty."""
    middles = [2 * end - cost for cost, end in zip(costs, accumulate(costs), strict=True)]
    total = 2 * sum(costs)
    return [sum(middle * ranks < total * rank for middle in middles) for rank in range(ranks)] + [len(costs)]


class SharedTowers:
    """The towers of one model, for one call. `hidden` names keyword arguments that are not meant for them."""

    def __init__(
        self, parts: ModelParts, randomness: RankRandomness, input_ids: Tensor | None, hidden: Container[str]
    ) -> None:
        self.parts, self.randomness, self.input_ids, self.hidden = parts, randomness, input_ids, hidden
        self.cp = randomness.mesh.cp
        self.features: list[Tensor] = []  # whole-row tensors made here, which can be freed once they are sharded
        # The innermost model with a method does the work; outer ones pass the call on.
        self._owners = {name: module for module in parts.chain for name in METHODS if hasattr(type(module), name)}
        self._methods = {name: getattr(owner, name) for name, owner in self._owners.items()}

    def installed(self) -> AbstractContextManager:
        return self._calling({name: partial(self._encode, name) for name in self._methods})

    @contextmanager
    def _calling(self, methods: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, method in methods.items():
                stack.enter_context(patched(self._owners[name], name, method))
            yield

    def _encode(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method, kwargs = self._methods[name], {key: x for key, x in kwargs.items() if key not in self.hidden}
        with self._calling(self._methods):  # a video method may call the image method
            arguments = named(method, args, kwargs)
            items = self._items(name, method, arguments) if arguments and self.cp.size > 1 else None
            output = self._share(method, arguments, items) if arguments and items else method(*args, **kwargs)
        if name == "get_audio_features" and name in self.parts.family.towers:
            self._check_audio(output)
        return output

    def _items(self, name: str, method: Callable[..., Any], arguments: Mapping[str, Any]) -> Items | None:
        """Return the items to share, or `None` if the tower must run whole on every rank."""
        split, kind = self.parts.family.towers.get(name), name.split("_")[1]
        towers = [tower for path, tower in self.parts.towers().items() if ("audio" in path) == (kind == "audio")]
        if any(isinstance(module, BatchNorm) and module.training for t in towers for module in t.modules()):
            reason = "BatchNorm makes its items depend on each other"
        elif split is None:
            reason = "no `register_family` says how its input splits"
        elif defining_module(split).startswith("hf_cp_trainer.") and (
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
        warn_once(
            f"The {kind} tower of {type(self.parts.outer).__name__} runs whole on every rank, because {reason}. "
            "That is exact, but it saves no time or memory there."
        )
        return None

    def _share(self, method: Callable[..., Any], arguments: Mapping[str, Any], items: Items) -> Any:
        cp, costs = self.cp, list(items.costs)
        edges = balance(costs, cp.size)
        shares = [sum(costs[edges[rank] : edges[rank + 1]]) for rank in range(cp.size)]
        start, stop = edges[cp.rank : cp.rank + 2]
        if idle := start == stop:  # encode the cheapest item and discard it, so that backward is the same everywhere
            start = costs.index(min(costs))
            stop = start + 1
        with together(cp), self.randomness.own(self.parts.model.training):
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
        token = getattr(self.parts.outer.config, "audio_token_id", None)
        if features is not None and features.ndim == 2 and token is not None and self.input_ids is not None:
            if (count := int((self.input_ids == token).sum())) != len(features):
                raise ValueError(
                    f"Audio features and audio tokens do not match, tokens: {count}, features: {len(features)}. "
                    "Check that the row was not truncated."
                )


@contextmanager
def frozen_without_autograd(towers: Iterable[nn.Module]) -> Iterator[None]:
    """Checkpointing would make a frozen tower keep activations that nothing needs."""
    with ExitStack() as stack:
        for tower in towers:
            if isinstance(tower, PreTrainedModel) and not trainable(tower):
                stack.enter_context(patched(tower, "forward", partial(_frozen, tower.forward)))
        yield


def _frozen(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves((args, kwargs)))
    with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
