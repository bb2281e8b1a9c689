"""Write docs/api.md from the docstrings of the names that hf_cp_trainer exports."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import hf_cp_trainer

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEADER = """# API reference

`python tools/api_reference.py` writes this page from the docstrings. Import each name from `hf_cp_trainer`.
"""
EXAMPLE = re.compile(r"^Example:\n((?: {4}.*\n?|\n(?= {4}))+)", re.MULTILINE)
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^ {4}(\*{0,2}\w+): ", re.MULTILINE)


def markdown(docstring: str) -> str:
    """Turn a docstring's sections, such as `Args:`, into lists, and unindent its example."""

    def as_list(section: re.Match[str]) -> str:
        title, body = section.groups()
        entries = ENTRY.sub(r"- `\1`: ", body)
        return f"{title}:\n\n{re.sub(r'(?m)^ +', '  ', entries)}"

    return SECTION.sub(as_list, EXAMPLE.sub(lambda example: textwrap.dedent(example[1]), docstring))


def call(name: str, function: Callable[..., object]) -> str:
    """Return the parameters and their defaults as a block of code."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in ("self", "thresholds") and not parameter.name.startswith("_"):
            parameters.append(parameter.replace(annotation=parameter.empty))
    signature = re.sub(r"<(?:class|function) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(parameters)))
    return f"```\n{name}{signature}\n```"


def documented_methods(kind: type) -> list[str]:
    """Return a class's own public methods and properties that have a docstring, but those that only override one."""
    inherited = {name for base in kind.__mro__[1:] for name in vars(base)} - {"__call__"}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    names = [name for name in vars(kind) if not name.startswith("_") and name not in inherited | fields]
    members = {name: getattr(kind, name) for name in names}
    return [name for name, x in members.items() if (callable(x) or isinstance(x, property)) and x.__doc__]


def describe(name: str) -> list[str]:
    """Return the paragraphs for one exported name."""
    value = getattr(hf_cp_trainer, name)
    paragraphs = [f"## `{name}`"]
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        paragraphs.append(call(name, value))
    paragraphs.append(markdown(inspect.getdoc(value) or ""))
    for method_name in documented_methods(value) if inspect.isclass(value) else []:
        method = getattr(value, method_name)
        paragraphs.append(f"### `{name}.{method_name}`")
        if callable(method):
            paragraphs.append(call(method_name, method))
        paragraphs.append(markdown(inspect.getdoc(method) or ""))
    return paragraphs


def page() -> str:
    paragraphs = [paragraph for name in hf_cp_trainer.__all__ for paragraph in describe(name)]
    return "\n\n".join(paragraph.strip() for paragraph in [HEADER, *paragraphs]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
