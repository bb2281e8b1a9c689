"""The model card of a run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import yaml
from huggingface_hub import ModelCardData

from hf_cp_trainer.integrations.trainer.output_folder import CONTEXT_CONFIG, MODEL_CARD, RUN_FILE
from hf_cp_trainer.tuning.source import ModelSource
from hf_cp_trainer.version import __version__

_LOADING_AN_EXTENDED_ADAPTER = f"""\
PEFT does not read `{CONTEXT_CONFIG}`, and without it the adapter gives wrong results. `hf-cp-trainer` applies it. In
Python, set its two fields in the config before you load the base model:

```python
fields = json.loads(Path(ADAPTER, "{CONTEXT_CONFIG}").read_text())
config = AutoConfig.from_pretrained(BASE)
config.get_text_config().max_position_embeddings = fields["max_position_embeddings"]
config.get_text_config().rope_parameters = fields["rope_parameters"]
```"""


@dataclass(frozen=True)
class Card:
    """What a card says. All that a user has named or written stands in blocks of code, so it is never markup.

    Args:
        source: The model that the run started from.
        is_adapter: The run has trained LoRA adapters.
        method: `--method`.
        settings: Those of `run.yaml` that are worth showing.
    """

    source: ModelSource
    is_adapter: bool
    method: str
    settings: Mapping[str, object]

    def write(self, folder: Path, results: Mapping[str, float]) -> None:
        """Write `README.md`, with these results by their descriptions."""
        kind = "A LoRA adapter" if self.is_adapter else "A fine-tuned model"
        sections = [f"---\n{self._front_matter()}\n---", f"# {kind}, trained with {self.method.upper()}"]
        if self.source.extension:
            sections.append(f"Its context is extended {self.source.extension.describe()}.")
            if self.is_adapter:
                sections.append(_LOADING_AN_EXTENDED_ADAPTER)
        rows = [(name, f"{value:,}" if isinstance(value, int) else f"{value:.4f}") for name, value in results.items()]
        sections += [
            "## Results",
            _table(("Result", "Value"), rows),
            "## Settings",
            _code_block(yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True)),
            f"`{RUN_FILE}` has all of them, and `hf-cp-trainer train --config {RUN_FILE}` repeats the run.",
            "## Versions",
            _table(("Package", "Version"), self._versions()),
        ]
        (folder / MODEL_CARD).write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    def _front_matter(self) -> str:
        is_on_hub = not Path(self.source.name).exists()
        return ModelCardData(
            base_model=self.source.name if is_on_hub else None,  # the hub refuses a path
            library_name="peft" if self.is_adapter else "transformers",
            tags=["generated_from_trainer", "hf-cp-trainer", self.method],
        ).to_yaml()

    def _versions(self) -> list[tuple[str, str]]:
        packages = ["transformers", "torch", "accelerate"]
        if self.is_adapter:
            packages.append("peft")
        if self.method != "sft":
            packages.append("trl")
        if self.source.options.load_in_4bit:
            packages.append("bitsandbytes")
        return [("hf-cp-trainer", __version__), *((package, metadata.version(package)) for package in packages)]


def _table(titles: tuple[str, str], rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [titles, ("---", "---"), *rows])


def _code_block(text: str) -> str:
    """Return YAML between fences that are longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
