"""Which of a model's layers run in FP8, and the patch that makes them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from hf_cp_trainer.compat.fsdp import class_unsharded
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.fast.gated_mlp import gated_mlps, is_gated, normed_mlps
from hf_cp_trainer.layers.fp8.gated_mlp import fp8_mlp_forward
from hf_cp_trainer.layers.fp8.linear import Fp8Linear, InputCasts
from hf_cp_trainer.layers.fp8.products import SIZE_MULTIPLE, Caster
from hf_cp_trainer.model.parts import ModelParts

# Nothing inside a module of one of these names runs in FP8. Rounding would change what routers and indexers choose.
_LEFT_OUT = frozenset({"router", "gate", "indexer", "lora_A", "lora_B"})


@dataclass(frozen=True)
class Fp8Recipe:
    """Chooses the layers that run in FP8.

    Args:
        min_features: A layer with fewer inputs or outputs gains nothing, and is left out.
        module_filter: The user's. It gets each chosen layer and its name in the model, and says whether to take it.
    """

    min_features: int
    module_filter: Callable[[nn.Module, str], bool] | None = None

    def layers(self, parts: ModelParts) -> list[nn.Linear]:
        """Return the wide `nn.Linear` modules of the decoder's layers, unless their `forward` has been replaced."""
        names = {module: name for name, module in parts.model.named_modules()}
        return [
            module
            for path, module in parts.layers.named_modules()
            if isinstance(module, nn.Linear)
            and getattr(module.forward, "__func__", None) is nn.Linear.forward
            and self._is_wide(module)
            and _LEFT_OUT.isdisjoint(path.split("."))
            and (self.module_filter is None or self.module_filter(module, names[module]))
        ]

    def _is_wide(self, layer: nn.Linear) -> bool:
        sizes = (layer.in_features, layer.out_features)
        return all(size >= self.min_features and size % SIZE_MULTIPLE == 0 for size in sizes)

    def check(self, parts: ModelParts) -> None:
        """Raise `UnsupportedError` if FP8 would do nothing for the model that is trained."""
        name = class_unsharded(parts.outer).__name__
        if getattr(parts.outer, "is_quantized", False):
            raise UnsupportedError(
                f"The weights of {name} are quantized, and FP8 needs them in bf16. Load them so, or leave FP8 out."
            )
        if not parts.find(self.layers):
            by_filter = ", and that `module_filter_func` accepts" if self.module_filter else ""
            raise UnsupportedError(
                f"No layer of {name} would run in FP8. It takes the decoder's `nn.Linear` layers whose sizes are "
                f"multiples of {SIZE_MULTIPLE} and at least {self.min_features}{by_filter}. Use bf16."
            )

    @contextmanager
    def applied(
        self, parts: ModelParts, config: ContextParallelConfig, dtype: torch.dtype, device: torch.device
    ) -> Iterator[None]:
        """Run the chosen layers in FP8 until the block ends. `dtype` is that of their outputs."""
        caster = Caster(
            dtype, compiles=config.fuses(device.type, size=1, threshold=0)
        )  # weights are large at any length
        inputs = InputCasts(caster)
        with ExitStack() as stack:
            stack.callback(inputs.forget)
            for layer in parts.find(self.layers):
                stack.enter_context(patched(layer, "forward", Fp8Linear(layer, caster, inputs).forward))
            for mlp in parts.find(gated_mlps) if config.fused_kernels else ():
                if is_gated(type(mlp).forward):  # its class may have been patched since it was found
                    forward = partial(fp8_mlp_forward, mlp, mlp.forward, mlp in parts.find(normed_mlps))
                    stack.enter_context(patched(mlp, "forward", forward))
            yield
