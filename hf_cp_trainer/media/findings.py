"""What earlier calls have shown about a model's towers."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from hf_cp_trainer.model.families.registry import Splitter


@dataclass
class TowerFindings:
    """The results of trials and of watching hooks. They last as long as the model, and agree within a CP group.

    Args:
        trial_results: For each trial that has run, the splitter if it passed on every rank, and otherwise `None`.
        shared: The kinds of media whose tower's work the ranks have shared.
        changed_by_hooks: The `id`s of the encoders and projectors in which a hook of the user's has changed values.
    """

    trial_results: dict[Hashable, Splitter | None] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)
    changed_by_hooks: set[int] = field(default_factory=set)
