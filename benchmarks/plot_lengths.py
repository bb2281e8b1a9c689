"""Plot step time and peak memory against length, from the results of `suite.py lengths`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

CURVES = {  # (stock, liger, workload)
    (True, False, "dense"): "stock",
    (True, True, "dense"): "stock, Liger",
    (False, True, "dense"): "this trainer, Liger",
    (False, True, "packed"): "this trainer, Liger, packed",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("outputs/benchmarks.jsonl"))
    parser.add_argument("--output", type=Path, default=Path("outputs/lengths.png"))
    cli = parser.parse_args()
    runs = [run for run in map(json.loads, cli.results.read_text().splitlines()) if "lengths" in run.get("groups", ())]
    runs = [run for run in runs if not (run.get("flash_attention_4") or run.get("transformer_engine"))]
    if not (runs := [run for run in runs if not run.get("out_of_memory")]):
        parser.error(f"{cli.results} holds no lengths. Run `benchmarks/suite.py lengths` with torch's kernels.")

    figure, (time, memory) = plt.subplots(1, 2, figsize=(10, 4), sharex=True, layout="constrained")
    for key, label in CURVES.items():
        latest = {run["length"]: run for run in runs if (run["stock"], run["liger"], run["workload"]) == key}
        lengths = sorted(latest)
        for axes, field in ((time, "step_s"), (memory, "peak_gib")):
            axes.plot(lengths, [latest[n][field] for n in lengths], marker="o", label=label)
    ticks = sorted({run["length"] for run in runs})
    for axes, name in ((time, "step, s"), (memory, "peak, GiB")):
        axes.set(xscale="log", xlabel="tokens in a sequence", ylabel=name, ylim=0)
        axes.set_xticks(ticks, [f"{n:,}" for n in ticks])
        axes.minorticks_off()
    time.legend()
    figure.suptitle(f"One rank of {runs[-1]['cp']} with simulated peers, on {runs[-1]['device']}")
    figure.savefig(cli.output, dpi=100)


if __name__ == "__main__":
    main()
