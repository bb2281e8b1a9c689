"""Show how much of the modelled wire time runs beside compute, from a trace of `rank_step.py --wire --trace`."""

import argparse
import json
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

SHOWN_MS = {"forward": (0.2, 40), "backward": (0.6, 80)}  # where in the step each panel begins, and its length


def read_spans(trace: Path) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths, in ms, of the main stream's work and of the transfers."""
    events = [x for x in json.loads(trace.read_text())["traceEvents"] if x.get("cat") in ("kernel", "gpu_memcpy")]
    ((main_stream, _),) = Counter(x["args"]["stream"] for x in events).most_common(1)
    compute = [(x["ts"], x["dur"]) for x in events if x["args"]["stream"] == main_stream]
    wire = [(x["ts"], x["dur"]) for x in events if "spin_kernel" in x["name"]]
    origin = (min(compute)[0], 0)
    return (np.array(compute) - origin) / 1000, (np.array(wire) - origin) / 1000


def overlap(compute: np.ndarray, wire: np.ndarray) -> float:
    starts = np.maximum.outer(compute[:, 0], wire[:, 0])
    ends = np.minimum.outer(compute.sum(1), wire.sum(1))
    return float((ends - starts).clip(min=0).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--output", type=Path, default=Path("overlap.png"))
    cli = parser.parse_args()
    compute, wire = read_spans(cli.trace)
    print(f"{wire[:, 1].sum():.0f} ms on the wire, {overlap(compute, wire):.0f} ms of them beside compute")

    figure, panels = plt.subplots(2, figsize=(10, 3.2), layout="constrained")
    for axes, (name, (share, length)) in zip(panels, SHOWN_MS.items(), strict=True):
        start = share * compute[:, 0].max()
        axes.broken_barh(compute, (0.6, 0.8), color="tab:blue", linewidth=0)
        axes.broken_barh(wire, (-0.4, 0.8), color="tab:orange", linewidth=0)
        axes.set(xlim=(start, start + length), yticks=[0, 1], yticklabels=["wire", "compute"], title=name)
    panels[-1].set_xlabel("ms of the step")
    figure.savefig(cli.output, dpi=100)


if __name__ == "__main__":
    main()
