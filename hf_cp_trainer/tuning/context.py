"""A model's limit on the length of a sequence, and extending it by scaling RoPE."""

import copy
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from hf_cp_trainer.errors import summarize
from hf_cp_trainer.integrations.trainer.output_folder import CONTEXT_CONFIG
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.options.model import LoadOptions

Rope = dict[str, Any]  # a config's `rope_parameters`, or those of one type of layer

FORMAT = 1  # of `CONTEXT_CONFIG`
SCALINGS = ("yarn", "linear", "llama3")
_ORIGINAL_LIMIT = "original_max_position_embeddings"
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}  # Llama 3.1's
_READS_THE_LIMIT = ("dynamic", "longrope")  # their frequencies depend on `max_position_embeddings`
_MROPE_KEYS = ("mrope_section", "mrope_interleaved")
_KEPT_KEYS = ("rope_theta", "partial_rotary_factor", *_MROPE_KEYS)  # whatever the scaling


@dataclass(frozen=True)
class Extension:
    """The fields of a decoder's config that extend its context.

    Args:
        max_position_embeddings: The new limit.
        rope_parameters: All of them, as the config holds them. `None` for a model without RoPE.
    """

    max_position_embeddings: int
    rope_parameters: Rope | None

    @classmethod
    def read(cls, file: Path) -> "Extension":
        """Read the file that `write` has put beside an adapter."""
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] != FORMAT:
                raise ValueError("It is from a later release of hf-cp-trainer")
            return cls(stored["max_position_embeddings"], stored["rope_parameters"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot read {file}. {summarize(error)}.") from None

    def write(self, folder: Path) -> None:
        (folder / CONTEXT_CONFIG).write_text(json.dumps({"version": FORMAT, **asdict(self)}, indent=2) + "\n")

    def applied_to(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Return a copy of a model's config with these fields."""
        config = copy.deepcopy(config)
        decoder = config.get_text_config(decoder=True)
        decoder.max_position_embeddings = self.max_position_embeddings
        if self.rope_parameters:
            decoder.rope_parameters = copy.deepcopy(self.rope_parameters)
        return config

    def describe(self) -> str:
        rope = next(iter(_scalable(self.rope_parameters or {})), {})
        scaling = f"{rope['rope_type']} with a factor of {rope['factor']:g}" if rope.get("factor") else "no scaling"
        theta = f", theta {rope['rope_theta']:,.0f}" if rope.get("rope_theta") else ""
        return f"up to {self.max_position_embeddings:,} tokens: {scaling}{theta}"


def limit_of(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that a model is made for, if its config says."""
    decoder = config.get_text_config(decoder=True)
    limit = getattr(decoder, "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    # Qwen's instructions add YaRN to a config, and leave its limit as it was.
    yarns = [rope for rope in _scalable(_rope_of(decoder)) if rope["rope_type"] == "yarn" and rope.get("factor")]
    return max([limit, *(int(rope["factor"] * rope[_ORIGINAL_LIMIT]) for rope in yarns)])


def past_the_limit(config: PreTrainedConfig, length: int) -> str | None:
    """Say that a sequence of this length is past the model's limit, with the remedy. Return `None` if it is not."""
    limit = limit_of(config)
    if limit is None or length <= limit:
        return None
    if has_position_table(config):
        remedy = "The model has learnt a position for each of those, so its context cannot be extended."
    elif scaling := suggested_scaling(config):
        remedy = f"`--rope_scaling {scaling}` extends its context, and `--rope_scaling none` goes past it unscaled."
    else:
        remedy = "`--rope_scaling none` goes past it."
    return f"The longest sequence has {length:,} tokens, and the model's limit is {limit:,}. {remedy}"


def suggested_scaling(config: PreTrainedConfig) -> str | None:
    """Return the `--rope_scaling` that suits a model: the one that it has already, or YaRN. `None` if none does."""
    ropes = _scalable(_rope_of(config.get_text_config(decoder=True)))
    kind = ropes[0]["rope_type"] if ropes else None
    if kind == "default":
        return "yarn"
    return kind if kind in SCALINGS else None


def extension_for(config: PreTrainedConfig, options: LoadOptions, length: int) -> Extension | None:
    """Return the extension that the flags ask for, or `None` if they leave the config as it is.

    Args:
        config: The model's.
        options: `--rope_scaling` and `--rope_theta`.
        length: The tokens that a sequence must be able to have.
    """
    if options.rope_scaling is None and options.rope_theta is None:
        return None
    decoder = config.get_text_config(decoder=True)
    limit = limit_of(config)
    scaling = _parse_scaling(options.rope_scaling)
    parameters = copy.deepcopy(_rope_of(decoder))
    ropes = _scalable(parameters)
    if (scaling or options.rope_theta is not None) and not (ropes and limit):
        raise ValueError(
            f"{config.model_type} has no RoPE to scale. To go past its limit, give `--rope_scaling none` alone."
        )
    if limit is None:
        return None

    new_limit = max(limit, length)
    for rope in ropes:
        if scaling:
            new_limit = _scale(rope, scaling, limit, length)
        if options.rope_theta is not None:
            rope["rope_theta"] = _checked_theta(options.rope_theta)
    if _reads_the_limit(parameters):
        new_limit = limit
    if new_limit == limit and parameters == _rope_of(decoder):
        return None
    extension = Extension(new_limit, parameters or None)
    _check_takes_effect(config, extension, scaling.get("rope_type"))
    return extension


def may_pass_the_limit(options: LoadOptions) -> bool:
    """Whether `--rope_scaling` allows sequences past the limit: unscaled, or with a RoPE that follows their length."""
    return options.rope_scaling == "none" or _reads_the_limit(_parse_scaling(options.rope_scaling))


def _reads_the_limit(parameters: Rope) -> bool:
    """Whether the limit is a parameter of this RoPE, and so cannot rise."""
    return any(rope["rope_type"] in _READS_THE_LIMIT for rope in _scalable(parameters))


def _rope_of(decoder: PreTrainedConfig) -> Rope:
    return getattr(decoder, "rope_parameters", None) or {}


def _scalable(parameters: Rope) -> list[Rope]:
    """Return the parameters of the layers that see far. A sliding window's distances do not grow with the sequence."""
    if "rope_type" in parameters:
        return [parameters]
    return [rope for layer_type, rope in parameters.items() if isinstance(rope, dict) and "sliding" not in layer_type]


def _parse_scaling(given: str | Mapping[str, object] | None) -> Rope:
    """Return the parameters that `--rope_scaling` sets. A `--config` file may give them as a mapping."""
    if given is None or given == "none":
        return {}
    if given in SCALINGS:
        return {"rope_type": given}
    try:
        scaling: Rope = dict(json.loads(given) if isinstance(given, str) else given)
        scaling["rope_type"] = scaling.pop("type", None) or scaling["rope_type"]
    except (ValueError, TypeError, KeyError):
        raise ValueError(
            f"`--rope_scaling` is {given}. Give {', '.join(SCALINGS)}, none, or a JSON object with a `rope_type`."
        ) from None
    if unknown := scaling.keys() - {*RopeParameters.__annotations__, *_MROPE_KEYS}:
        raise ValueError(f"`--rope_scaling` has `{min(unknown)}`, which is no parameter of RoPE. Leave it out.")
    factor = scaling.get("factor", 1)
    if type(factor) not in (int, float) or not 1 <= factor < math.inf:
        raise ValueError(f"`--rope_scaling` has the factor {factor!r}. Give a number of at least 1.")
    return scaling


def _checked_theta(theta: float) -> float:
    if not 1 < theta < math.inf:
        raise ValueError(f"`--rope_theta` is {theta:g}. Give more than 1.")
    return theta


def _scale(rope: Rope, scaling: Rope, limit: int, length: int) -> int:
    """Change one type of layer's parameters in place, and return the new limit.

    Without a factor in `scaling`, the model's own is multiplied by as much as `length` needs.
    """
    kind = scaling["rope_type"]
    is_same_kind = rope["rope_type"] == kind
    old_factor = rope.get("factor") or 1
    growth = math.ceil(length / limit)
    if "factor" not in scaling and growth <= 1:
        return limit
    if "factor" not in scaling and not is_same_kind and rope["rope_type"] != "default":
        remedy = f"`--rope_scaling {rope['rope_type']}`" if rope["rope_type"] in SCALINGS else "`--rope_scaling none`"
        raise ValueError(
            f"The model was trained with RoPE of the type {rope['rope_type']}, which {kind} would undo. Give {remedy}, "
            "or replace it with JSON that has a `factor`."
        )

    original_limit = rope.get(_ORIGINAL_LIMIT) or round(limit / old_factor)
    if not is_same_kind:
        for key in rope.keys() - _KEPT_KEYS:
            del rope[key]
    if kind in ("yarn", "llama3", "longrope"):
        rope[_ORIGINAL_LIMIT] = original_limit
    if kind == "llama3":
        rope.update(_LLAMA3_BANDS | rope)
    rope.update({"factor": old_factor * growth} | scaling)
    rope["factor"] = float(rope["factor"])
    if kind == "yarn":
        return max(int(rope["factor"] * rope[_ORIGINAL_LIMIT]), limit * growth if "factor" not in scaling else 0)
    return round(limit * rope["factor"] / old_factor)


def _check_takes_effect(config: PreTrainedConfig, extension: Extension, rope_type: str | None) -> None:
    """Build the extended model without weights. Refuse if that fails, or if it ignores the scaling."""
    if has_position_table(config):
        raise ValueError(
            f"{config.model_type} has learnt {limit_of(config):,} positions, and its context cannot be extended. "
            "Give `--max_length` with `--long_rows`, or take another model."
        )
    try:
        extended = extension.applied_to(config)
        extended.get_text_config(decoder=True).validate_rope()
        model = skeleton(extended)
    except Exception as error:  # each config and each model has checks of its own
        raise ValueError(f"{config.model_type} does not take this `--rope_scaling`. {summarize(error)}") from None
    types_in_use = [getattr(module, "rope_type", None) for module in model.modules()]
    types_in_use += [kind for by_layer in types_in_use if isinstance(by_layer, dict) for kind in by_layer.values()]
    if rope_type and rope_type not in types_in_use:
        raise ValueError(f"{config.model_type} ignores the scaling of RoPE. Give `--rope_scaling none`.")


def has_position_table(config: PreTrainedConfig) -> bool:
    """Whether the shape of some weight depends on the limit, as GPT-2's position embedding does."""
    longer = Extension(2 * (limit_of(config) or 0), None).applied_to(config)
    shapes = [[weight.shape for weight in skeleton(each).parameters()] for each in (config, longer)]
    return shapes[0] != shapes[1]
