"""The decoder's edge: whole rows go in, this rank's tokens run through the layers, and whole rows come out."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import attention, guard, memory, upstream
from .anatomy import Anatomy, accepts, is_custom, parameters, vocabulary
from .attention.masks import Mask
from .batch import FILLS, OWN_KEYS, Batch, check_range, documents_of, tokens_of
from .collectives import Group
from .deferred import Deferred
from .documents import Documents
from .errors import UnsupportedError, agree
from .layout import Layout
from .plan import Plan, activate
from .session import Session

CACHE_KEYS = ("cache", "past_key_values", "cache_params")
CACHE_REFUSAL = (
    "The model got a cache inside a context-parallel step, where none is filled. Give it the whole row, use "
    "`generate()`, or run it outside the step."
)


@dataclass
class Call:
    """What the outermost module of a call tells the decoder."""

    documents: Documents
    defer: bool = False  # the standard loss is all that is wanted
    scores_padding: bool = False
    whole_rows: list[Tensor] = field(default_factory=list)  # shared media features
    met: bool = False  # this rank has met the others at the decoder, so they no longer wait to hear of its errors


class Cut:
    def __init__(self, anatomy: Anatomy, session: Session) -> None:
        self.anatomy, self.session = anatomy, session
        self.positions_skip_padding: bool | None = None  # known once the guard has probed the decoder
        self.stays_sharded = False  # a call has shown that the model needs no whole row after the decoder

    def run(self, forward: Callable[..., Any], call: Call, inputs: Batch) -> Any:
        anatomy, session, mesh = self.anatomy, self.session, self.session.mesh
        if anatomy.family.embed:
            inputs = dict(anatomy.family.embed(anatomy.decoder, inputs))
        plan = self._plan(forward, call, inputs)
        inputs = {key: value for key, value in inputs.items() if key not in OWN_KEYS}  # the plan holds what they say
        spare = memory.spare_bytes(session, anatomy, plan.layout.rows * plan.layout.local)
        call.met = True
        plan.keep_bytes = agree(mesh.lockstep(anatomy.model), offer=spare)
        if first := self.positions_skip_padding is None:
            self.positions_skip_padding = self._probe(forward, plan)
        local = self._cut(forward, plan, inputs)
        plan.passed_keys = frozenset(local)
        if call.defer and call.whole_rows:
            memory.release([*call.whole_rows, *(inputs.get("deepstack_visual_embeds") or ()), inputs["inputs_embeds"]])
        with (
            self._noise_at_full_length(plan, inputs.get("input_ids")),
            activate(plan),
            upstream.checkpoints_bound(anatomy.decoder.modules(), plan.bind),
            session.own_randomness(anatomy.decoder.training),
            guard.changing_hooks(anatomy.decoder.modules() if first and mesh.cp.size > 1 else ()) as hooks,
        ):
            for mask in upstream.tree_leaves(local.get("attention_mask")):
                if isinstance(mask, Mask):
                    attention.prepare_route(mask, plan)
            output = self._restore(forward(**local), plan, call)
        if first and not mesh.lockstep(anatomy.model).least([not hooks])[0]:
            self.positions_skip_padding = None  # so that a refusal is repeated
            self.positions_skip_padding = self._probe(forward, plan, hooks)
        return output

    def _plan(self, forward: Callable[..., Any], call: Call, inputs: Batch) -> Plan:
        name, tokens, session = type(self.anatomy.decoder).__name__, tokens_of(inputs), self.session
        assert tokens is not None
        for key in CACHE_KEYS:  # some models make an empty one for their decoder
            if (cache := inputs.pop(key, None)) is not None and (cache.get_seq_length() or call.met):
                raise UnsupportedError(CACHE_REFUSAL)
        decoder = self.anatomy.decoder
        if tokens.ndim == 2 and not is_custom(decoder):
            check_range("input_ids", tokens, vocabulary(self.anatomy.embedding))
        if vars(decoder).get("layerdrop") and decoder.training and session.mesh.cp.size > 1:
            raise UnsupportedError(f"With `layerdrop`, the ranks would skip different layers of {name}. Set it to 0.")
        if inputs.get("output_attentions") or getattr(self.anatomy.config, "output_attentions", False):
            raise UnsupportedError(
                "Context parallelism never forms the attention weights. Turn `output_attentions` off."
            )
        documents = documents_of(inputs) if call.met else call.documents  # a second call may be on other rows
        if documents.real.shape != tokens.shape[:2]:
            if documents.packed or call.defer:
                raise UnsupportedError(
                    f"The batch has {tuple(documents.real.shape)} tokens, but {name} got {tuple(tokens.shape[:2])}. A "
                    "merge that changes the length belongs in `prepare_model_inputs_for_cp`, which must also return "
                    "the expanded `labels`."
                )
            documents = documents_of(inputs)
        elif isinstance(mask := inputs.get("attention_mask"), Tensor):  # a wrapper may have hidden more tokens
            documents = replace(
                documents, real=documents_of({"input_ids": documents.real, "attention_mask": mask}).real
            )
        for key, value in inputs.items():
            whole = key == "deepstack_visual_embeds" or key not in parameters(forward) or key == "logits_to_keep"
            for x in upstream.tree_leaves(None if whole else value):
                if isinstance(x, Tensor) and _token_axis(key, x, documents) is None:
                    raise UnsupportedError(
                        f"{name} takes `{key}`, which has no value per token and so cannot be cut. {guard.REMEDY}"
                    )
        if call.scores_padding and session.config.strategy == "transformer_engine":
            raise UnsupportedError(
                "A padding token has a label to predict, and Transformer Engine does not compute attention for "
                "padding. Set the labels of padding, and of the first token after it, to -100."
            )
        cp, parallelism = session.mesh.cp, session.mesh.accelerator.parallelism_config
        heads = getattr(self.anatomy.config, "num_attention_heads", None) or cp.size
        trade, ring = session.attention_groups(max(1, heads // parallelism.tp_size) if parallelism else heads)
        return Plan(
            Layout(len(tokens), tokens.shape[1], cp.size, cp.rank),
            documents,
            cp,
            trade,
            ring,
            session.config,
            query_scale=self.anatomy.family.query_scale,
            padding_matters=call.scores_padding or not (call.defer and self.stays_sharded),
            gather_keys=cp.size > 1 and parallelism.cp_handler.cp_comm_strategy == "allgather",
        )

    def _probe(self, forward: Callable[..., Any], plan: Plan, hooks: Container[Callable] = ()) -> bool:
        alone, real = Group(plan.cp.device), torch.ones(guard.ROWS, guard.TOKENS, dtype=torch.bool)
        layout = Layout(guard.ROWS, guard.TOKENS)
        small = Plan(layout, Documents(real, ~real), alone, alone, alone, plan.config, query_scale=plan.query_scale)
        small.probing = True
        with activate(small), upstream.rng_forked(plan.cp.device):
            return guard.probe(self.anatomy, forward, plan.cp.device, hooks)

    def _cut(self, forward: Callable[..., Any], plan: Plan, inputs: Batch) -> Batch:
        layout, documents, device = plan.layout, plan.documents, plan.cp.device
        local = dict(inputs)
        positions = inputs.get("position_ids")
        if positions is None:
            counted = (documents.real.cumsum(1) - 1).clamp(min=0)
            positions = counted if self.positions_skip_padding else torch.arange(layout.length) - documents.first
        positions = torch.atleast_2d(positions.to(device))
        plan.positions = positions.expand(*positions.shape[:-2], layout.rows, -1).contiguous()
        defaults = {"position_ids": plan.positions, "use_cache": False}
        if inputs.get("attention_mask") is None:  # without one, transformers reads the layout's jump as a boundary
            defaults["attention_mask"] = torch.ones_like(documents.real, dtype=torch.long, device=device)
        local |= {key: value for key, value in defaults.items() if accepts(forward, key)}
        if "logits_to_keep" in parameters(
            forward
        ):  # a decoder that drops the early tokens itself would drop the wrong ones
            local["logits_to_keep"] = None

        axes = {key: _token_axis(key, x, documents) for key, x in local.items() if isinstance(x, Tensor)}
        dims = {key: axis for key, axis in axes.items() if axis is not None}
        fills = FILLS | {"visual_pos_masks": False}
        if (features := local.get("deepstack_visual_embeds")) is not None:  # one row for each visual token
            visual = local["visual_pos_masks"].reshape(layout.rows, layout.length, -1)[..., 0]
            rows = layout.cut(visual.flatten().cumsum(0).view_as(visual) - 1)[layout.cut(visual, fill=False)]
            local["deepstack_visual_embeds"] = [x.index_select(0, rows) for x in features]
        if layout.size > 1:
            # Accelerate cuts private copies of the integer tensors. It does so in place and outside autograd, so the
            # others are cut here, with the same index. It gets whole chunks: torch 2.11 lists the index in Python.
            buffers = {
                key: layout.pad(local[key], dims[key], fills.get(key)).unflatten(dims[key], (layout.chunks, -1))
                for key in dims
                if not local[key].is_floating_point()
            }
            index = torch.arange(layout.chunks, device=device)[None].clone()
            assert self.session.exits is not None
            self.session.exits.enter_context(
                upstream.sharded_buffers(
                    self.session.mesh.accelerator, [*buffers.values(), index], [*(dims[k] for k in buffers), 1]
                )
            )
            if index[0].tolist() != [layout.rank, layout.chunks - 1 - layout.rank]:
                raise UnsupportedError("Torch's context-parallel load balancing is turned off. Leave it on.")
            local |= {key: layout.cut(local[key], dims[key], fills.get(key)) for key in dims if key not in buffers}
            local |= {key: x.flatten(dims[key], dims[key] + 1) for key, x in buffers.items()}

        embeds = local.get("inputs_embeds")
        if embeds is not None and not embeds.requires_grad and torch.is_grad_enabled() and self._towers_learn():
            # Another replica's batch may have media. Then its backward runs through the layers, and so must this one.
            local["inputs_embeds"] = embeds.detach().requires_grad_()
        return local

    def _towers_learn(self) -> bool:
        return any(p.requires_grad for tower in self.anatomy.towers().values() for p in tower.parameters())

    @contextmanager
    def _noise_at_full_length(self, plan: Plan, input_ids: Tensor | None) -> Iterator[None]:
        """NEFTune scales its noise by the row's length, and draws it from the generator that the ranks share."""
        table = self.anatomy.embedding
        with ExitStack() as stack:
            if input_ids is not None and table is not None and table.training and hasattr(table, "neftune_noise_alpha"):
                ready = [plan.layout.cut(table(input_ids))]

                def embed(ids: Tensor) -> Tensor:
                    return ready.pop() if ready else upstream.call_with_hooks(table, ids)

                stack.enter_context(upstream.calls_replaced(table, embed))
            yield

    def _restore(self, output: Any, plan: Plan, call: Call) -> Any:
        """Return the decoder's output as one process would have it."""
        hidden, layout = output if isinstance(output, Tensor) else output[0], plan.layout
        if call.defer:
            self.stays_sharded = True
        gathered = partial(setattr, self, "stays_sharded", False)
        done = {id(hidden): Deferred.of(plan, hidden, gathered) if call.defer else plan.gather(hidden)}

        def restore(name: Any, x: Tensor) -> Tensor:
            if id(x) not in done and layout.size > 1:
                if x.ndim == 2 and len(x) == layout.rows * layout.local:  # router logits
                    done[id(x)] = plan.gather(x.unflatten(0, (layout.rows, -1))).flatten(0, 1)
                elif x.shape[:2] == (layout.rows, layout.local):
                    done[id(x)] = plan.gather(x)
                else:
                    raise UnsupportedError(
                        f"{type(self.anatomy.decoder).__name__} returns `{name}`, which has no value per token and so "
                        f"cannot be put together from the ranks. {guard.REMEDY}"
                    )
            return done.get(id(x), x)

        if not isinstance(output, Mapping):
            return upstream.tree_map_only(Tensor, partial(restore, "an output"), output)
        for name in list(output):
            output[name] = upstream.tree_map_only(Tensor, partial(restore, name), output[name])  # type: ignore[index]
        return output


def _token_axis(name: str, x: Tensor, documents: Documents) -> int | None:
    if name == "position_ids":
        return x.ndim - 1
    return 1 if x.shape[:2] == documents.real.shape and name != "logits_to_keep" else None
