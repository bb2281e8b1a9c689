"""A workaround for bitsandbytes on CPUs with AVX-512 BF16."""

from torch import nn


def keep_4_bit_layout(model: nn.Module) -> None:
    """Keep 4-bit layers from repacking their weights at the first call in `eval()` mode.

    The repacking is in place and for good. The new layout has no backward, and FSDP2's shards keep the old one.
    """
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False
