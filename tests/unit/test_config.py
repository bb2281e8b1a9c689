"""The options."""

import pytest

from hf_cp_trainer.config import ContextParallelConfig


@pytest.mark.parametrize("options", [{"strategy": "fast"}, {"head_groups": 0}, {"keep_attention": "yes"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ContextParallelConfig(**options)
