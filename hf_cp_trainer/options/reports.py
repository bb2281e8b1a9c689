"""The options of the commands that only report: `inspect`, `plan` and `verify`."""

from dataclasses import dataclass

from hf_cp_trainer.options.base import Options, flag


@dataclass(frozen=True)
class InspectOptions(Options):
    """The flags of `inspect`."""

    title = "the report"

    show: int = flag(1, "Print this many first rows.", minimum=0)
    json: bool = flag(False, "Print one JSON object.")


@dataclass(frozen=True)
class PlanOptions(Options):
    """The flags of `plan`."""

    title = "the job"

    length: int = flag(None, "Tokens in one replica's batch. Required.")
    gpus: int = flag(None, "GPUs of the job, over all nodes. Required.")
    gpus_per_node: int = flag(8, "GPUs on each node.")
    gpu_memory: float = flag(80, "Memory of each GPU.", metavar="GIB")
    host_memory: float = flag(2048, "Memory of each node.", metavar="GIB")
    lora: bool = flag(False, "Plan for LoRA adapters instead of all the weights.")
    load_in_4bit: bool = flag(False, "Plan for a decoder whose weights are quantized to NF4. It needs --lora.")
    media: float = flag(0.9, "The share of tokens that come from images.")
    shared: float = flag(0.0, "The share of tokens that repeat a prefix, as `inspect` shows it.")
    ep: int | None = flag(None, "Ranks that split each layer's experts. Default: 1, unless only more make the job fit.")
    tp: int = flag(1, "Ranks that split the projections of attention and of the MLPs.")
    sequence_parallel: bool = flag(False, "The ranks of --tp also split their tokens, outside attention and the MLPs.")
    node_bandwidth: float = flag(350, "What a GPU receives from its own node, for the modelled time.", metavar="GB/S")
    network_bandwidth: float = flag(50, "What each GPU receives from other nodes.", metavar="GB/S")
    output: str | None = flag(None, "The Accelerate config to write. Default: cpN_dpM.yaml.", metavar="FILE")
    json: bool = flag(False, "Print one JSON object.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is None or self.gpus is None:
            raise ValueError("Give `--length` and `--gpus`.")
        if not (0 <= self.media <= 1 and self.gpu_memory > 0):
            raise ValueError("Give `--media` between 0 and 1, and a positive `--gpu_memory`.")
        if not 0 <= self.shared < 1:
            raise ValueError(f"`--shared` is {self.shared:g}. Give at least 0, and less than 1.")
        if self.gpus > self.gpus_per_node and self.gpus % self.gpus_per_node:
            raise ValueError(f"{self.gpus} GPUs do not fill nodes of {self.gpus_per_node}. Set `--gpus_per_node`.")
        if self.sequence_parallel and self.tp == 1:
            raise ValueError("`--sequence_parallel` splits tokens among the ranks of `--tp`. Give `--tp` 2 or more.")
        if not (self.node_bandwidth > 0 and self.network_bandwidth > 0):
            raise ValueError("Give a positive `--node_bandwidth` and `--network_bandwidth`.")


@dataclass(frozen=True)
class VerifyOptions(Options):
    """The flags of `verify`."""

    title = "the check"

    cp: int | None = flag(None, "Ranks that split each sequence. Default: 2, or with --gpu all the GPUs.")
    dp: int = flag(1, "Data-parallel replicas.")
    tp: int = flag(1, "Ranks that split each attention layer and MLP.")
    sequence_parallel: bool = flag(False, "Give those ranks different tokens outside attention and the MLPs.")
    ep: int = flag(1, "Ranks that share out each layer's experts.")
    lora: bool = flag(False, "Train LoRA adapters instead of all the weights.")
    packed: bool = flag(False, "Pack the batch into one sequence.")
    prefixes: bool = flag(False, "Give the examples common prefixes, which are computed once.")
    weights: bool = flag(False, "Use the real checkpoint instead of a small random model.")
    fused_kernels: bool = flag(True, "Run the layers' own code instead of their fused forms, to find a fault's cause.")
    gpu: bool = flag(False, "Check this node's GPUs and kernels in bf16, and time them.")
    fp8: bool = flag(False, "With --gpu, check FP8 against torchao's own layers on one GPU.")
    json: bool = flag(False, "Print one JSON object.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fp8 and not self.gpu:
            raise ValueError("`--fp8` checks a GPU's kernels. Add `--gpu`.")
        has_other_axes = max(self.dp, self.tp, self.ep) > 1 or self.sequence_parallel
        if self.gpu and (self.weights or self.packed or self.prefixes or has_other_axes or not self.fused_kernels):
            raise ValueError(
                "`--gpu` checks one CP group on a small random model. Leave `--weights`, `--packed`, `--prefixes`, "
                "`--dp`, `--tp`, `--ep` and `--no_fused_kernels` out."
            )
