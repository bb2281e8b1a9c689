"""What a step takes of its device: model FLOPs utilization (MFU), and memory."""

import resource
import time

import torch
from torch import Tensor, nn

from hf_cp_trainer.memory.allocator import GIB
from hf_cp_trainer.memory.sizes import attention_widths
from hf_cp_trainer.model.parts import ModelParts, config_size, vocabulary
from hf_cp_trainer.plan.segments import NONE, Segments

# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. The first key that a GPU's name contains counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
}
MEASURED_SIZES = {"cpu": 1024, "cuda": 8192}  # of the product that stands in for another device's data sheet


class FlopCounter:
    """Adds up the products that a replica's training calls need: in the decoder, its attention and the head.

    As is usual for MFU, recomputation does not count. Neither do padding, the towers, and a prefix that is shared.
    """

    def __init__(self, parts: ModelParts) -> None:
        """Read the model's sizes, before its weights are sharded."""
        self.total = 0.0
        self._per_token = _flops_per_token(parts)
        self._attention = _attention_layers(parts)

    def add(self, segments: Segments) -> None:
        """Count a call of the decoder on these segments, unless it computes no gradients."""
        if not torch.is_grad_enabled():
            return
        keys = _visible_tokens(segments)
        self.total += self._per_token * len(keys)
        for window, width in self._attention.items():
            # Two products in the forward pass, and four in the backward pass
            self.total += 12 * width * int((keys.clamp(max=window) if window else keys).sum())


def _flops_per_token(parts: ModelParts) -> float:
    """Return a token's FLOPs outside attention: 4 for each weight that it meets, and 2 more if that is trained."""
    chosen_experts = config_size(parts.config, "num_experts_per_tok")
    flops = 4.0 * parts.width * vocabulary(parts.head)
    if parts.head is not None and all(weight.requires_grad for weight in parts.head.parameters()):
        flops *= 1.5
    tables = {module.weight for module in parts.layers.modules() if isinstance(module, nn.Embedding)}
    for weight in set(parts.layers.parameters()) - tables:
        size = unpacked_size(weight)
        if chosen_experts and weight.ndim == 3 and parts.width in weight.shape[1:]:  # a stack of experts
            size = chosen_experts * size // len(weight)
        flops += size * (6 if weight.requires_grad else 4)
    return flops


def unpacked_size(weight: Tensor) -> int:
    """Return a weight's number of values, also if bitsandbytes has packed them."""
    quantization = getattr(weight, "quant_state", None)
    return quantization.shape.numel() if quantization else weight.numel()


def _attention_layers(parts: ModelParts) -> dict[int, int]:
    """Return the total width of the attention layers, by the most keys that a query reads, or 0 for all."""
    window = config_size(parts.config, "sliding_window") or config_size(parts.config, "attention_chunk_size")
    widths = attention_widths(parts).values()
    layer_types = getattr(parts.config, "layer_types", None) or ["sliding_attention"] * len(widths)
    totals: dict[int, int] = {}
    for layer_type, width in zip(layer_types, widths, strict=False):
        is_local = layer_type in ("sliding_attention", "chunked_attention")
        limit = (window if is_local else 0) or config_size(parts.config, "index_topk")
        totals[limit] = totals.get(limit, 0) + width
    return totals


def _visible_tokens(segments: Segments) -> Tensor:
    """Return, for each token that is no padding, how many tokens causal attention lets it see."""
    visible = segments.offsets + 1
    if segments.parents is not None:
        lengths = segments.cu_seqlens.diff().tolist()
        in_ancestors: list[int] = []
        for parent in segments.parents.tolist():
            in_ancestors.append(0 if parent == NONE else in_ancestors[parent] + lengths[parent])
        visible = visible + torch.tensor(in_ancestors)[segments.ids]
    return visible[segments.non_padding]


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return a device's FLOP/s: from its data sheet, or else its best in a few large matrix products."""
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        if known := [tflops for key, tflops in PEAK_TFLOPS.items() if key in name]:
            return 1e12 * known[0]
    size = MEASURED_SIZES.get(device.type, MEASURED_SIZES["cpu"])
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # which waits for the device
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def peak_memory_gib(device: torch.device) -> float:
    """Return the most that this process has held of its device's memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
