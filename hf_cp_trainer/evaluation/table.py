"""A report as text."""

from collections.abc import Iterator
from itertools import groupby

from hf_cp_trainer.evaluation.results import Report, Result

_ROLES = ("Model", "Compared")


def as_text(report: Report) -> str:
    """Return a line for each model, the loss by position, and each model's needle grid."""
    results = dict(zip(_ROLES, report.results, strict=False))
    sections = [[f"{role + ':':11}{_describe(result)}" for role, result in results.items()]]
    if report.results[0].losses:
        sections.append(list(_aligned(_loss_rows(report))))
    for result, role in zip(report.results, ("Needles", "Needles of the compared model"), strict=False):
        if result.cells:
            total = f"{role}: {result.needle_accuracy:.0%} found, and the answers' loss is {result.needle_loss:.4f}."
            legend = "At each depth: the trials that found it, and the answers' loss."
            sections.append([total, legend, *_aligned(_needle_rows(result))])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _describe(result: Result) -> str:
    context = result.extension or (result.limit and f"up to {result.limit:,} tokens")
    return f"{result.model} ({context})" if context else result.model


def _loss_rows(report: Report) -> list[list[str]]:
    """Return a row for each bin, and then the totals. Each model has a column of tokens and one of losses."""
    by_span = [{(each.start, each.stop): each for each in report.bins(result)} for result in report.results]
    rows = [["Position", "Tokens", "Loss", "Tokens", "Compared"][: 1 + 2 * len(by_span)]]
    for start, stop in sorted({span for bins in by_span for span in bins}):
        row = [f"{start:,} - {stop - 1:,}"]
        for bins in by_span:
            found = bins.get((start, stop))
            row += [f"{found.tokens:,}", f"{found.loss:.4f}"] if found else ["0", "-"]
        rows.append(row)
    rows.append(["All", *(text for each in report.results for text in (f"{each.tokens:,}", f"{each.loss:.4f}"))])
    rows.append(["Perplexity", *(text for each in report.results for text in ("", f"{each.perplexity:.5g}"))])
    return rows


def _needle_rows(result: Result) -> list[list[str]]:
    rows = [["Length", *(f"{100 * depth:g}%" for depth in sorted({cell.depth for cell in result.cells}))]]
    for length, cells in groupby(result.cells, key=lambda cell: cell.length):
        rows.append([f"{length:,}", *(f"{cell.found}/{cell.trials} {cell.loss:5.2f}" for cell in cells)])
    return rows


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(text.rjust(width) for text, width in zip(row, widths, strict=True))
