"""A random batch for a model, made from its config alone, with media where one of the usual layouts fits."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_cp_trainer.layers.sparse.indexer import needs_left_padding
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import IGNORE, Inputs

TEXT_TOKENS = (61, 50)  # of each row


@dataclass
class Sample:
    batch: Inputs  # two padded rows
    media: list[str]
    per_token: tuple[str, ...]

    def packed(self) -> Inputs:
        """The two rows as one."""
        real = self.batch["attention_mask"].bool()
        row = {key: x[real][None] if key in self.per_token else x for key, x in self.batch.items()}
        row["position_ids"] = (real.cumsum(1) - 1)[real][None]
        if "pixel_attention_mask" in row and row["pixel_values"].ndim == 5:  # images grouped by row
            row |= {key: row[key].flatten(0, 1)[None] for key in ("pixel_values", "pixel_attention_mask")}
        return {key: x for key, x in row.items() if key != "attention_mask"}


def make_sample(model: Any) -> Sample:
    """Each row gets one item of each kind of media that the model can be shown."""
    torch.manual_seed(0)
    found: dict[str, tuple[Inputs, int]] = {}
    was_training = model.training
    model.eval()
    for kind, layouts in (("image", _images), ("video", _videos), ("audio", _sounds)):
        with suppress(AttributeError, TypeError, ValueError):  # the config has no such tower
            for inputs in layouts(model.config) if _token(model.config, kind) is not None else ():
                if inputs.keys() <= parameters(model.forward).keys():
                    with suppress(Exception), torch.no_grad():  # not this model's layout
                        candidate = found | {kind: (inputs, _count_features(model, kind, inputs) // 2)}
                        model(**_assemble(model, candidate).batch)
                        found = candidate
                        break
    model.train(was_training)
    sample = _assemble(model, found)
    return _with_tiles(model.config, sample) if "aspect_ratio_ids" in parameters(model.forward) else sample


def _with_tiles(config: Any, sample: Sample) -> Sample:
    """Give each row an image of two tiles, which all but its first tokens see by cross-attention."""
    side, is_real = _sizes(config)[2], (torch.arange(config.vision_config.max_num_tiles) < 2).long().expand(2, 1, -1)
    sees = sample.batch["attention_mask"] * (sample.batch["attention_mask"].cumsum(1) > 10)
    image = {
        "pixel_values": torch.randn(*is_real.shape, 3, side, side),
        "aspect_ratio_ids": torch.tensor([[2], [2]]),
        "aspect_ratio_mask": is_real,
        "cross_attention_mask": sees[..., None, None] * is_real[:, None],
    }
    return Sample(sample.batch | image, ["image"], (*sample.per_token, "cross_attention_mask"))


def _field(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _token(config: Any, kind: str, part: str = "") -> int | None:
    return _field(config, f"{kind}_{part}token_id", f"{kind}_{part}token_index", f"{kind}_{part}id")


def _count_features(model: Any, kind: str, inputs: Inputs) -> int:
    method = _field(model.base_model, f"get_{kind}_features") or _field(model, f"get_{kind}_features")
    if method is None:  # the error about too few placeholders has the count
        try:
            model(**_assemble(model, {kind: (inputs, 2)}).batch)
        except ValueError as error:
            return int(re.findall(r"features: (\d+)", str(error))[0])
    names = parameters(method)
    first, *others = inputs
    output = method(inputs[first], **{key: inputs[key] for key in others if key in names}, return_dict=True)
    features = output.get("pooler_output", output.get("last_hidden_state"))
    return sum(x.shape[:-1].numel() for x in ([features] if isinstance(features, Tensor) else features))


def _assemble(model: Any, media: dict[str, tuple[Inputs, int]]) -> Sample:
    config, rng = model.config, torch.Generator().manual_seed(0)
    items, types, has_towers = [], [], hasattr(config, "vision_config") or bool(media)
    for kind, (_, count) in media.items():
        group = "audio" if kind == "audio" else "vision"
        start, end = (
            next((t for g in (kind, group) if (t := _token(config, g, f"{edge}_"))), 20) for edge in ("start", "end")
        )
        items += [start, *[_token(config, kind)] * count, end]
        types += [0, *[1 + ("image", "video", "audio").index(kind)] * count, 0]
    rows: dict[str, list[Tensor]] = {}
    for length in TEXT_TOKENS:  # the media lie across the middle, which is an edge of every layout
        text = torch.randint(40, min(250, config.get_text_config().vocab_size), (length,), generator=rng)
        labels = text.masked_fill(torch.arange(length) < 3, IGNORE)
        columns = {"input_ids": (text, items), "labels": (labels, [IGNORE] * len(items))}
        columns["attention_mask"] = (torch.ones_like(text), [1] * len(items))
        for key in {"mm_token_type_ids", "token_type_ids"} & parameters(model.forward).keys() if has_towers else ():
            columns[key] = (torch.zeros_like(text), types)
        if config.model_type == "paligemma":  # its types mark the answer, which follows the media
            columns["token_type_ids"] = ((torch.arange(length) >= 30).long(), [0] * len(items))
            columns["labels"][0][:30] = IGNORE
        for key, (x, middle) in columns.items():
            rows.setdefault(key, []).append(torch.cat([x[:30], x.new_tensor(middle), x[30:]]))
    pad = getattr(config.get_text_config(), "pad_token_id", None)
    fills = {"labels": IGNORE, "input_ids": pad if isinstance(pad, int) and pad >= 0 else 0}
    side = "left" if any(map(needs_left_padding, model.modules())) else "right"
    batch = {key: pad_sequence(x, True, fills.get(key, 0), side) for key, x in rows.items()}
    return Sample(
        batch | {key: x for inputs, _ in media.values() for key, x in inputs.items()}, list(media), tuple(rows)
    )


def _sizes(config: Any) -> tuple[int, int, int]:
    """The tower's patch side, frames in a patch, and image side."""
    names = (("model_patch_size", "patch_size"), ("temporal_patch_size", "patch_temporal"), ("image_size",))
    patch, frames, side = (_field(config.vision_config, *choices) for choices in names)
    patch, side = (x[0] if isinstance(x, list | tuple) else x for x in (patch or 16, side or 224))
    return patch, frames or 1, side


def _patches(config: Any, pixels: str, grid: str) -> Iterator[Inputs]:
    patch, frames, _ = _sizes(config)
    for shape in ((3 * frames * patch**2,), (3, patch, patch)):
        yield {pixels: torch.randn(2 * 24, *shape), grid: torch.tensor([[1, 4, 6]] * 2)}


def _images(config: Any) -> Iterator[Inputs]:
    patch, _, side = _sizes(config)
    yield from _patches(config, "pixel_values", "image_grid_thw")
    flat, grid = {"pixel_values": torch.randn(2 * 24, 3 * patch**2)}, torch.tensor([[1, 4, 6]] * 2)
    yield flat | {"image_grid_hw": grid[:, 1:]}
    yield flat | {"image_grid_thw": grid, "image_merge_sizes": torch.tensor([2, 2])}
    yield {"pixel_values": torch.randn(1, 3, patch, 2 * 96 * patch), "target_sizes": torch.tensor([[8, 12]] * 2)}
    crops = {  # one crop for each image, of which 20 patches are pooled into 5 tokens
        "pixel_values": torch.randn(2, (side // patch) ** 2, 3 * patch**2),
        "image_token_pooling": torch.arange(20).view(5, 4).repeat(2, 1),
        "image_grids": torch.tensor([[1, 1, 2, 2]] * 2),
        "image_num_crops": torch.tensor([1, 1]),
    }
    yield crops
    yield crops | {"image_position_ids": torch.cartesian_prod(*[torch.arange(side // patch)] * 2).expand(2, -1, -1)}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
    yield {"pixel_values": torch.rand(2, 36, 3 * patch**2), "image_position_ids": places}
    yield {
        "pixel_values": torch.randn(2, 24, 3 * patch**2),
        "spatial_shapes": torch.tensor([[4, 6]] * 2),
        "pixel_attention_mask": torch.ones(2, 24, dtype=torch.long),
    }
    for size in (min(side, 12 * patch), side):
        pixels, sizes = torch.randn(2, 3, size, size), torch.tensor([[size, size]] * 2)
        yield {"pixel_values": pixels[:, None], "pixel_attention_mask": torch.ones(2, 1, size, size, dtype=torch.bool)}
        yield {"pixel_values": pixels[:, None], "pixel_attention_mask": torch.ones(2, 1, dtype=torch.bool)}
        yield {"pixel_values": pixels, "image_sizes": sizes}
        yield {"pixel_values": pixels}
    if pinpoints := getattr(config, "image_grid_pinpoints", None):
        height, width = min(pinpoints, key=sum)
        tiles = torch.randn(2, 1 + height * width // side**2, 3, side, side)
        yield {"pixel_values": tiles, "image_sizes": torch.tensor([[height, width]] * 2)}


def _videos(config: Any) -> Iterator[Inputs]:
    yield from _patches(config, "pixel_values_videos", "video_grid_thw")


def _sounds(config: Any) -> Iterator[Inputs]:
    for shape in ((2, 6400), (2, 1, 6400)):
        yield {"input_values": torch.randn(shape), "padding_mask": torch.ones(2, 6400, dtype=torch.bool)}
    tower = _field(config, "audio_config", "encoder_config")
    bins = _field(tower, "num_mel_bins", "input_feat_size", "feature_size", "input_dim") or 128
    for frames in (64, 100, 2 * (_field(tower, "max_source_positions") or 1500)):  # Whisper's takes only its own length
        features, mask = torch.randn(2, frames, bins), torch.ones(2, frames, dtype=torch.bool)
        for x in (features, features.mT.contiguous()):
            yield {"input_features": x, "input_features_mask": mask}
            yield {"input_features": x, "feature_attention_mask": mask.int()}
            yield {"input_features": x}
