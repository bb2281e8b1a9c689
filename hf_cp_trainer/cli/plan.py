"""Estimate each rank's memory for every arrangement of the GPUs, and say how to launch the best."""

import argparse
import json
import math
from dataclasses import asdict

from hf_cp_trainer.cli.notes import note, silence_libraries
from hf_cp_trainer.cli.plan_launch import describe_best, train_command, write_config
from hf_cp_trainer.cli.plan_tables import comparison_record, print_tables
from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.layers.parallel.sizes import check_splits, ep_sizes
from hf_cp_trainer.layers.recurrent import scans_take_state
from hf_cp_trainer.layers.sharing import layer_that_cannot_share
from hf_cp_trainer.memory.candidates import Candidate, choose
from hf_cp_trainer.memory.cluster import Cluster
from hf_cp_trainer.memory.estimate import Recipe
from hf_cp_trainer.memory.wire import Network
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.options.reports import PlanOptions
from hf_cp_trainer.plan.branches import MIN_SAVED_FRACTION
from hf_cp_trainer.tuning.context import has_position_table, past_the_limit, suggested_scaling
from hf_cp_trainer.tuning.source import ModelSource


def run(flags: argparse.Namespace) -> int:
    """Print the estimates and write the config. Return 1 if nothing fits."""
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
    cluster = Cluster(options.gpus, options.gpus_per_node, options.gpu_memory, options.host_memory)
    tokens = _computed_tokens(parts, options.length, options.shared)
    recipe = Recipe(tokens, options.lora or source.adapter is not None, options.media, source.quantized_bits())
    if options.load_in_4bit and not recipe.lora:
        raise ValueError("4-bit weights cannot be trained. Add `--lora`, or leave `--load_in_4bit` out.")
    candidates = [Candidate.of(parts, recipe, splits, cluster, network) for splits in _allowed_splits(parts, options)]
    chosen = choose(candidates, options.ep, network)
    splits = chosen.splits
    best = chosen.best

    if best is None:
        choice = None
        advice = [
            f"Nothing fits in {options.gpu_memory:g} GiB on a GPU and {options.host_memory:g} on a host.",
            _other_ep(candidates) or cluster.remedy(parts, recipe, splits),
        ]
    else:
        file = write_config(options, best, parts)
        scaling = (suggested_scaling(config) or "none") if limit_note else None
        command = train_command(flags, options, best, splits, file, scaling)
        launch = {"mode": chosen.mode, "config": str(file), "command": command}
        choice = {"cp": best.cp, "dp": best.dp, **splits._asdict(), **launch}
        advice = describe_best(best, chosen.mode, splits, file, command, flags.model)
    if options.json:
        arrangements = [asdict(arrangement) for arrangement in chosen.arrangements]
        comparison = [comparison_record(candidate, chosen.shown.cp, network) for candidate in candidates]
        print(json.dumps({"tokens": tokens, "splits": arrangements, "comparison": comparison, "best": choice}))
    else:
        if options.shared and tokens == options.length:
            print("`--shared` saves no memory here: it is under a tenth, or this model cannot share its prefixes.")
        print_tables(candidates, chosen, recipe, network)
        print("\n".join(advice))
    return 1 if best is None else 0


def _allowed_splits(parts: ModelParts, options: PlanOptions) -> list[Splits]:
    """Return the options' splits with each `ep` that the model allows, from 1 up. Refuse sizes that it does not."""
    asked = Splits(options.tp, options.ep or 1, options.sequence_parallel)
    check_splits(parts, asked, options.gpus)
    return [asked._replace(ep=ep) for ep in ep_sizes(parts, options.gpus)]


def _other_ep(candidates: list[Candidate]) -> str | None:
    """Name the values of `--ep` with which the job fits, if there are any."""
    fitting = [str(candidate.splits.ep) for candidate in candidates if candidate.best]
    return f"It fits with another `--ep`: {', '.join(fitting)}." if fitting else None


def _computed_tokens(parts: ModelParts, length: int, shared: float) -> int:
    """Return the tokens of a batch that the layers run, which are fewer if it runs as a prefix tree."""
    is_tree = shared >= MIN_SAVED_FRACTION and layer_that_cannot_share(parts) is None and scans_take_state(parts)
    return math.ceil(length * (1 - shared)) if is_tree else length
