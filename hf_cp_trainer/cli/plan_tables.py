"""The estimates that `plan` prints, as tables or for JSON."""

from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.memory.candidates import Candidate
from hf_cp_trainer.memory.estimate import Recipe
from hf_cp_trainer.memory.wire import GB, Network

MODE_TITLES = {"kept": "attention kept", "recomputed": "attention recomputed", "offloaded": "activations offloaded"}
TRAFFIC_TITLES = {"fsdp": "FSDP2", "experts": "exchange", "tp": "tp"}


def print_tables(candidates: list[Candidate], chosen: Candidate, recipe: Recipe, network: Network) -> None:
    """Print the chosen candidate's memory. If the weights can be split, also compare the candidates."""
    _print_memory(chosen, recipe)
    if len(candidates) > 1:
        _print_comparison(candidates, chosen.shown.cp)
    if len(candidates) > 1 or chosen.splits.tp > 1:
        _print_wire(candidates, chosen.shown.cp, network)


def comparison_record(candidate: Candidate, cp: int, network: Network) -> dict[str, object]:
    """Return one `ep`'s rows of the comparison and of the wire time, for JSON."""
    traffic = candidate.traffic[cp] | {"total": candidate.total_traffic(cp)}
    wire = {
        kind: {"inside_bytes": round(x.inside), "between_bytes": round(x.between), "seconds": network.seconds(x)}
        for kind, x in traffic.items()
    }
    return {
        "ep": candidate.splits.ep,
        "cp": cp,
        "gib": candidate.arrangement(cp).gib,
        "modelled_wire": wire,
        "best": {"cp": candidate.best.cp, "mode": candidate.mode} if candidate.best else None,
    }


def describe_splits(splits: Splits) -> list[str]:
    """Return the settings that differ from plain FSDP2."""
    settings = [f"{name}={size}" for name, size in (("ep", splits.ep), ("tp", splits.tp)) if size > 1]
    return [*settings, "sequence parallelism"] if splits.sequence_parallel else settings


def _print_memory(candidate: Candidate, recipe: Recipe) -> None:
    trained = "LoRA" if recipe.lora else "all weights trained"
    quantized = [f"{recipe.quantized_bits}-bit weights"] if recipe.quantized_bits else []
    settings = ", ".join([trained, *quantized, *describe_splits(candidate.splits), "bf16", "AdamW"])
    job = f"{recipe.length:,} tokens with {settings} and activation checkpointing"
    print(f"Estimated peak GiB on each rank, for {job}:")
    titles = ["by default", *MODE_TITLES.values(), "then on a node's host"]
    print("   cp   dp" + "".join(f"{title:>23}" for title in titles))
    for arrangement in candidate.arrangements:
        columns = [*arrangement.gib.values(), arrangement.host_gib]
        print(f"{arrangement.cp:5}{arrangement.dp:5}" + "".join(f"{gib:23.1f}" for gib in columns))


def _print_comparison(candidates: list[Candidate], cp: int) -> None:
    """Print each `ep`'s memory at one `cp`, and the best arrangement that it allows."""
    print(f"The same at cp={cp}, for plain FSDP2 (ep=1) and with the experts split over ep ranks:")
    print("        ep" + "".join(f"{title:>23}" for title in ["by default", *MODE_TITLES.values()]) + "   its best")
    for candidate in candidates:
        columns = "".join(f"{gib:23.1f}" for gib in candidate.arrangement(cp).gib.values())
        best = f"cp={candidate.best.cp}, {MODE_TITLES[candidate.mode]}" if candidate.best else "nothing fits"
        print(f"{candidate.splits.ep:10}{columns}   {best}")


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
        print(f"{candidate.splits.ep:10}" + "".join(f"{value:14.2f}" for value in columns))
