"""Making a random batch for a model from its config alone, with media if one of the usual layouts fits.

The batch has two examples of different lengths. Each has one item of each kind of media, in the middle of its text:

    text ... <start> <image> <image> <end> <start> <audio> <end> ... text

No processor is needed. Each candidate from `sample_media.py` is given to the model, and the first that runs is kept.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from hf_cp_trainer.layers.sparse.indexer import needs_left_padding
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import IGNORE, Inputs
from hf_cp_trainer.verification.sample_media import (
    VisionSizes,
    candidate_audio,
    candidate_images,
    candidate_videos,
    first_attribute,
)

TEXT_LENGTHS = (61, 50)  # of the two examples
MEDIA_OFFSET = 30  # so the media lie across the middle, which is a boundary between chunks in every layout
NUM_UNLABELLED_TOKENS = 3
NUM_OWN_TOKENS = 11  # of an example that has a prefix in common with another
DEFAULT_DELIMITER = 20  # an ordinary token, for a model that names none around its media

_CANDIDATES: dict[str, Callable[[PreTrainedConfig], Iterator[Inputs]]] = {
    "image": candidate_images,
    "video": candidate_videos,
    "audio": candidate_audio,
}
_TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3}  # text is 0


@dataclass
class Sample:
    """A batch for `verify`.

    Args:
        batch: Padded examples.
        media: The kinds of media in it.
        per_token_keys: Its keys that have a value for each token.
    """

    batch: Inputs
    media: list[str]
    per_token_keys: tuple[str, ...]

    def with_common_prefixes(self) -> "Sample":
        """Return the examples twice, with the same media. The second time, their last tokens differ."""
        again = dict(self.batch)
        non_padding = self.batch["attention_mask"].bool()
        is_ending = non_padding & (non_padding.flip(1).cumsum(1).flip(1) <= NUM_OWN_TOKENS)
        for key in ("input_ids", "labels"):
            again[key] = self.batch[key].masked_fill(is_ending, DEFAULT_DELIMITER + 1)
        return replace(self, batch={key: torch.cat([x, again[key]]) for key, x in self.batch.items()})

    def packed(self) -> Inputs:
        """Return the examples as one packed sequence."""
        non_padding = self.batch["attention_mask"].bool()
        pack = {key: x[non_padding][None] if key in self.per_token_keys else x for key, x in self.batch.items()}
        del pack["attention_mask"]
        pack["position_ids"] = (non_padding.cumsum(1) - 1)[non_padding][None]
        groups_images_by_sequence = "pixel_attention_mask" in pack and pack["pixel_values"].ndim == 5
        if groups_images_by_sequence:
            for key in ("pixel_values", "pixel_attention_mask"):
                pack[key] = pack[key].flatten(0, 1)[None]
        return pack


class _Media(NamedTuple):
    """The two items of one kind."""

    inputs: Inputs
    tokens_per_item: int


def make_sample(model: PreTrainedModel) -> Sample:
    """Return a seeded batch for the model, with each kind of media for which a layout is found."""
    torch.manual_seed(0)
    was_training = model.training
    model.eval()
    media: dict[str, _Media] = {}
    for kind in _CANDIDATES:
        with suppress(AttributeError, TypeError, ValueError):  # the config has no such tower
            if found := _find_media(model, kind, media):
                media[kind] = found
    model.train(was_training)

    sample = _build_sample(model, media)
    if "aspect_ratio_ids" in parameters(model.forward):
        return _with_cross_attention_images(model.config, sample)
    return sample


def _find_media(model: PreTrainedModel, kind: str, other_media: dict[str, _Media]) -> _Media | None:
    """Return the first candidate of this kind with which the model runs, beside the media that were found before."""
    if _special_token(model.config, kind) is None:
        return None
    for inputs in _CANDIDATES[kind](model.config):
        if inputs.keys() <= parameters(model.forward).keys():
            with suppress(Exception), torch.no_grad():  # it is not this model's layout
                candidate = _Media(inputs, tokens_per_item=_count_features(model, kind, inputs) // 2)
                model(**_build_sample(model, other_media | {kind: candidate}).batch)
                return candidate
    return None


def _count_features(model: PreTrainedModel, kind: str, inputs: Inputs) -> int:
    """Return the number of placeholder tokens that both items need together."""
    method_name = f"get_{kind}_features"
    method = first_attribute(model.base_model, method_name) or first_attribute(model, method_name)
    if method is None:  # the model's error about too few placeholders has the count
        try:
            model(**_build_sample(model, {kind: _Media(inputs, tokens_per_item=2)}).batch)
        except ValueError as error:
            return int(re.findall(r"features: (\d+)", str(error))[0])
    media_key, *other_keys = inputs
    options = {key: inputs[key] for key in other_keys if key in parameters(method)}
    output = method(inputs[media_key], **options, return_dict=True)
    features = output.get("pooler_output", output.get("last_hidden_state"))
    entries = [features] if isinstance(features, Tensor) else features
    return sum(entry.shape[:-1].numel() for entry in entries)


def _build_sample(model: PreTrainedModel, media: dict[str, _Media]) -> Sample:
    """Return two padded examples of random text, with these media in each."""
    generator = torch.Generator().manual_seed(0)
    examples = [_build_example(model, media, length, generator) for length in TEXT_LENGTHS]

    pad_token = getattr(model.config.get_text_config(), "pad_token_id", None)
    has_pad_token = isinstance(pad_token, int) and pad_token >= 0
    fills = {"labels": IGNORE, "input_ids": pad_token if has_pad_token else 0}
    side = "left" if any(map(needs_left_padding, model.modules())) else "right"
    per_token_keys = tuple(examples[0])
    batch = {}
    for key in per_token_keys:
        sequences = [example[key] for example in examples]
        batch[key] = pad_sequence(sequences, batch_first=True, padding_value=fills.get(key) or 0, padding_side=side)
    for items in media.values():
        batch |= items.inputs
    return Sample(batch, list(media), per_token_keys)


def _build_example(
    model: PreTrainedModel, media: dict[str, _Media], text_length: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """Return the per-token keys of one example: random text, with the media's tokens inserted at `MEDIA_OFFSET`."""
    config = model.config
    media_tokens = []
    media_types = []
    for kind, items in media.items():
        placeholders = [_special_token(config, kind)] * items.tokens_per_item
        media_tokens += [_delimiter(config, kind, "start"), *placeholders, _delimiter(config, kind, "end")]
        media_types += [0, *[_TOKEN_TYPES[kind]] * items.tokens_per_item, 0]

    def insert(for_text: Tensor, for_media: list) -> Tensor:
        return torch.cat([for_text[:MEDIA_OFFSET], for_text.new_tensor(for_media), for_text[MEDIA_OFFSET:]])

    text = torch.randint(40, min(250, config.get_text_config().vocab_size), (text_length,), generator=generator)
    indices = torch.arange(text_length)
    is_paligemma = config.model_type == "paligemma"  # its token types mark the answer, which follows the media
    first_labelled = MEDIA_OFFSET if is_paligemma else NUM_UNLABELLED_TOKENS
    example = {
        "input_ids": insert(text, media_tokens),
        "labels": insert(text.masked_fill(indices < first_labelled, IGNORE), [IGNORE] * len(media_tokens)),
        "attention_mask": insert(torch.ones_like(text), [1] * len(media_tokens)),
    }
    if hasattr(config, "vision_config") or media:
        for key in {"mm_token_type_ids", "token_type_ids"} & parameters(model.forward).keys():
            example[key] = insert(torch.zeros_like(text), media_types)
    if is_paligemma:
        example["token_type_ids"] = insert((indices >= MEDIA_OFFSET).long(), [0] * len(media_tokens))
    return example


def _special_token(config: PreTrainedConfig, name: str) -> int | None:
    """Return the token that the config has for a name such as `"image"` or `"vision_start"`."""
    return first_attribute(config, f"{name}_token_id", f"{name}_token_index", f"{name}_id")


def _delimiter(config: PreTrainedConfig, kind: str, edge: str) -> int:
    """Return the token at the `"start"` or the `"end"` of an item of this kind."""
    group = "audio" if kind == "audio" else "vision"
    return _special_token(config, f"{kind}_{edge}") or _special_token(config, f"{group}_{edge}") or DEFAULT_DELIMITER


def _with_cross_attention_images(config: PreTrainedConfig, sample: Sample) -> Sample:
    """Give each example an image of two tiles, which all but its first ten tokens see, as in Llama 3.2 Vision."""
    side = VisionSizes.of(config).side
    has_tile = (torch.arange(config.vision_config.max_num_tiles) < 2).long().expand(2, 1, -1)  # [batch, images, tiles]
    mask = sample.batch["attention_mask"]
    sees_image = mask * (mask.cumsum(1) > 10)
    images = {
        "pixel_values": torch.randn(*has_tile.shape, 3, side, side),
        "aspect_ratio_ids": torch.tensor([[2], [2]]),
        "aspect_ratio_mask": has_tile,
        "cross_attention_mask": sees_image[..., None, None] * has_tile[:, None],
    }
    return Sample(sample.batch | images, ["image"], (*sample.per_token_keys, "cross_attention_mask"))
