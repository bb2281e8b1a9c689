"""Estimate each rank's memory for every split of the GPUs, and say how to launch the best."""

import argparse
import json
import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from hf_cp_trainer.cli.notes import note, silence_libraries
from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.integrations.accelerate.launch_config import accelerate_config
from hf_cp_trainer.layers.parallel.sizes import ep_sizes
from hf_cp_trainer.layers.recurrent import scans_take_state
from hf_cp_trainer.layers.sharing import layer_that_cannot_share
from hf_cp_trainer.memory.candidates import Candidate, choose
from hf_cp_trainer.memory.sharding import Sharding
from hf_cp_trainer.memory.sizes import count_parameters
from hf_cp_trainer.memory.splits import FITS, Cluster, Split
from hf_cp_trainer.memory.wire import GB, Network
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.options.reports import PlanOptions
from hf_cp_trainer.plan.branches import MIN_SAVED_FRACTION
from hf_cp_trainer.tuning.context import has_position_table, past_the_limit, suggested_scaling
from hf_cp_trainer.tuning.source import ModelSource

HEADER = "# Written by `hf-cp-trainer plan`"
MODE_TITLES = {"kept": "attention kept", "recomputed": "attention recomputed", "offloaded": "activations offloaded"}
TRAFFIC_TITLES = {"fsdp": "FSDP2", "experts": "exchange", "tp": "tp"}


def run(flags: argparse.Namespace) -> int:
    """Print the estimates and write the config. Return 1 if no split fits."""
    options = PlanOptions.from_flags(flags)
    silence_libraries()
    source = ModelSource.from_flags(flags)
    config = source.config()
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Train it with `transformers.Trainer`.")
    parts = ModelParts.of(skeleton(config))
    check_model(parts)
    if limit_note := past_the_limit(config, options.length):
        if has_position_table(config):
            raise ValueError(f"{limit_note} Give a shorter `--length`.")
        note(limit_note)
    network = Network(options.gpus, options.gpus_per_node, options.node_bandwidth, options.network_bandwidth)
    tokens = _computed_tokens(parts, options.length, options.shared)
    candidates = _candidates(parts, tokens, options.lora or source.adapter is not None, options, network)
    chosen = choose(candidates, options.ep, network)
    sharding = chosen.sharding
    best = chosen.best
    cp = chosen.shown.cp

    if best is None:
        choice = None
        advice = [
            f"Nothing fits in {FITS:.0%} of {options.gpu_memory:g} GiB on a GPU and {options.host_memory:g} on a host.",
            _remedy(candidates),
        ]
    else:
        file = _write_config(options, best, parts)
        scaling = (suggested_scaling(config) or "none") if limit_note else None
        command = _train_command(flags, options, best, sharding, file, scaling)
        sizes = {"cp": best.cp, "dp": best.dp, "ep": sharding.ep, "tp": sharding.tp}
        launch = {"mode": chosen.mode, "config": str(file), "command": command}
        choice = {**sizes, "sequence_parallel": sharding.sequence_parallel, **launch}
        advice = _describe_best(best, chosen.mode, sharding, file, command, flags.model)
    if options.json:
        splits = [asdict(split) for split in chosen.splits]
        comparison = [_comparison_record(candidate, cp, network) for candidate in candidates]
        print(json.dumps({"tokens": tokens, "splits": splits, "comparison": comparison, "best": choice}))
    else:
        if options.shared and tokens == options.length:
            print("`--shared` saves no memory here: it is under a tenth, or this model cannot share its prefixes.")
        _print_table(chosen.splits, tokens, sharding)
        if len(candidates) > 1:
            _print_comparison(candidates, cp)
        if len(candidates) > 1 or sharding.tp > 1:
            _print_wire(candidates, cp, network)
        print("\n".join(advice))
    return 1 if best is None else 0


def _candidates(parts: ModelParts, tokens: int, lora: bool, options: PlanOptions, network: Network) -> list[Candidate]:
    """Estimate the job for each `ep` that the model allows, from 1 up. Refuse sizes that it does not allow."""
    asked = Sharding(options.gpus, options.ep or 1, options.tp, options.sequence_parallel)
    asked.check(parts)
    cluster = Cluster(options.gpus, options.gpus_per_node, options.gpu_memory, options.host_memory)
    shardings = [replace(asked, ep=ep) for ep in ep_sizes(parts, options.gpus)]
    return [Candidate.of(parts, tokens, lora, options.media, sharding, cluster, network) for sharding in shardings]


def _remedy(candidates: list[Candidate]) -> str:
    """Say what to change in a job that does not fit."""
    fitting = [str(candidate.sharding.ep) for candidate in candidates if candidate.best]
    if fitting:
        return f"It fits with another `--ep`: {', '.join(fitting)}."
    return "Use more GPUs, shorter sequences or `--lora`."


def _computed_tokens(parts: ModelParts, length: int, shared: float) -> int:
    """Return the tokens of a batch that the layers run, which are fewer if it runs as a prefix tree."""
    is_tree = shared >= MIN_SAVED_FRACTION and layer_that_cannot_share(parts) is None and scans_take_state(parts)
    return math.ceil(length * (1 - shared)) if is_tree else length


def _write_config(options: PlanOptions, split: Split, parts: ModelParts) -> Path:
    """Write the Accelerate config for a split, and return its path. Only a file of this command is written over."""
    tp_suffix = f"_tp{options.tp}" if options.tp > 1 else ""
    file = Path(options.output or f"cp{split.cp}_dp{split.dp}{tp_suffix}.yaml")
    if file.exists() and not file.read_bytes().startswith(HEADER.encode()):
        raise ValueError(f"{file} exists, and this command did not write it. Choose another `--output`.")
    state_bytes = 12 * count_parameters(parts.model)  # a weight and AdamW's two moments, in fp32
    is_large = not options.lora and state_bytes > Thresholds().full_checkpoint_bytes
    config = accelerate_config(options.gpus, options.gpus_per_node, split.cp, "bf16", options.tp, is_large)
    text = yaml.safe_dump(config, sort_keys=False)
    file.write_text(f"{HEADER} for {options.length} tokens of {parts.outer.config.model_type}.\n{text}")
    return file


def _print_table(splits: list[Split], length: int, sharding: Sharding) -> None:
    settings = ", ".join([*_describe_sharding(sharding), "bf16", "AdamW"])
    print(f"Estimated peak GiB on each rank, for {length:,} tokens with {settings} and activation checkpointing:")
    titles = ["by default", *MODE_TITLES.values(), "then on a node's host"]
    print("   cp   dp" + "".join(f"{title:>23}" for title in titles))
    for split in splits:
        columns = [*split.gib.values(), split.host_gib]
        print(f"{split.cp:5}{split.dp:5}" + "".join(f"{gib:23.1f}" for gib in columns))


def _print_comparison(candidates: list[Candidate], cp: int) -> None:
    """Print each `ep`'s memory at one `cp`, and the best split that it allows."""
    print(f"The same at cp={cp}, for plain FSDP2 (ep=1) and with the experts split over ep ranks:")
    print("        ep" + "".join(f"{title:>23}" for title in ["by default", *MODE_TITLES.values()]) + "   its best")
    for candidate in candidates:
        columns = "".join(f"{gib:23.1f}" for gib in candidate.split(cp).gib.values())
        best = f"cp={candidate.best.cp}, {MODE_TITLES[candidate.mode]}" if candidate.best else "nothing fits"
        print(f"{candidate.sharding.ep:10}{columns}   {best}")


def _print_wire(candidates: list[Candidate], cp: int, network: Network) -> None:
    """Print each `ep`'s modelled traffic at one `cp`."""
    print(f"Modelled wire time of a step at cp={cp}, without attention's exchanges. Nothing has run on several GPUs.")
    print(
        f"A rank receives {network.inside_gb_per_second:g} GB/s inside its node and "
        f"{network.between_gb_per_second:g} GB/s between nodes, with even routing and no overlap:"
    )
    titles = [*(f"{title}, s" for title in TRAFFIC_TITLES.values()), "total, s", "GB inside", "GB between"]
    print("        ep" + "".join(f"{title:>14}" for title in titles))
    for candidate in candidates:
        total = candidate.total_traffic(cp)
        seconds = [network.seconds(candidate.traffic[cp][kind]) for kind in TRAFFIC_TITLES]
        columns = [*seconds, network.seconds(total), total.inside / GB, total.between / GB]
        print(f"{candidate.sharding.ep:10}" + "".join(f"{value:14.2f}" for value in columns))


def _comparison_record(candidate: Candidate, cp: int, network: Network) -> dict[str, object]:
    """Return one `ep`'s rows of those two tables, for JSON."""
    traffic = candidate.traffic[cp] | {"total": candidate.total_traffic(cp)}
    wire = {
        kind: {"inside_bytes": round(x.inside), "between_bytes": round(x.between), "seconds": network.seconds(x)}
        for kind, x in traffic.items()
    }
    return {
        "ep": candidate.sharding.ep,
        "cp": cp,
        "gib": candidate.split(cp).gib,
        "modelled_wire": wire,
        "best": {"cp": candidate.best.cp, "mode": candidate.mode} if candidate.best else None,
    }


def _train_command(
    flags: argparse.Namespace, options: PlanOptions, best: Split, sharding: Sharding, file: Path, scaling: str | None
) -> str:
    """Return the `train` command for a split. On several nodes, Accelerate's launcher starts it on each."""
    if options.gpus > options.gpus_per_node:
        launcher = ["accelerate", "launch", "--config_file", file, "-m", "hf_cp_trainer.cli"]
        ranks = []
    else:
        launcher = ["hf-cp-trainer"]
        ranks = ["--cp", best.cp, "--num_processes", options.gpus]
    if sharding.ep > 1:
        ranks += ["--ep", sharding.ep]
    if sharding.tp > 1:
        ranks += ["--tp", sharding.tp]
    if sharding.sequence_parallel:
        ranks.append("--sequence_parallel")
    words = [*launcher, "train", flags.model, "DATA", *ranks, "--max_length", options.length]
    if flags.lora_from:
        words += ["--lora_from", flags.lora_from]
    if options.lora:
        words.append("--lora")
    if scaling:
        words += ["--rope_scaling", scaling]
    if flags.trust_remote_code:
        words.append("--trust_remote_code")
    return shlex.join(map(str, words))


def _describe_sharding(sharding: Sharding) -> list[str]:
    """Return the settings that differ from plain FSDP2."""
    settings = [f"{name}={size}" for name, size in (("ep", sharding.ep), ("tp", sharding.tp)) if size > 1]
    return [*settings, "sequence parallelism"] if sharding.sequence_parallel else settings


def _script_settings(sharding: Sharding) -> list[str]:
    """Return the line that says what a script must set because Accelerate's config cannot hold it, if anything."""
    fields = [f"ep_size={sharding.ep}"] if sharding.ep > 1 else []
    if sharding.sequence_parallel:
        fields.append("sequence_parallel=True")
    return [f"That script must also set `ContextParallelConfig({', '.join(fields)})`."] if fields else []


def _describe_best(
    best: Split, mode: str, sharding: Sharding, file: Path, train_command: str, model_name: str
) -> list[str]:
    """Return the lines that name the best split, and say how to launch it."""
    script = f"accelerate launch --config_file {shlex.quote(str(file))} train.py --bf16 --activation_checkpointing"
    if mode == "offloaded":
        script += """ --activation_checkpointing_kwargs '{"offload": true}'"""
    sizes = ", ".join([f"cp={best.cp}", f"dp={best.dp}", *_describe_sharding(sharding)])
    summary = f"{sizes}, {MODE_TITLES[mode]}, about {best.gib[mode]:.1f} GiB"
    verify = f"hf-cp-trainer verify {shlex.quote(model_name)}"
    return [
        f"Best: {summary}. Train with:",
        f"  {train_command}",
        f"Wrote {file}. It launches a script of your own:",
        f"  {script}",
        *_script_settings(sharding),
        f"This says nothing of whether the model is supported. For that: {verify}",
    ]
