"""The prompt and the reference that `generate` and GRPO take from a row."""

from functools import partial

import chats
import pytest
from chats import said

from hf_cp_trainer.data.conversation import Row
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.prompts import GrpoCollator, PromptCollator, reference_of

user, assistant = (partial(said, role) for role in ("user", "assistant"))
PROMPT = "<s>user q</s><s>assistant "


def read(fields, **renamed):
    row = Row(fields, columns=Columns.of(renamed, None))
    collator = PromptCollator(chats.tokenizer())
    return collator.tokenizer.decode(collator.encode(row)["input_ids"]), reference_of(row)


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"messages": [user("q")]}, None),
        ({"messages": [user("q"), assistant(None)]}, None),
        ({"messages": [user("q"), assistant("a")], "solution": "other"}, "a"),
        ({"messages": [user("q"), assistant("<think>\nr\n</think>\n\na</s>")]}, "<think>\nr\n</think>\n\na</s>"),
        ({"conversation": [{"human": "q", "assistant": "a"}]}, "a"),
        ({"instruction": "q", "input": "", "output": ""}, None),
        ({"instruction": "q", "output": "a", "text": "### Instruction:\nq\n\n### Response:\na"}, "a"),
        ({"prompt": [user("q")], "completion": [assistant("a")]}, "a"),
        ({"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, "a"),
        ({"prompt": [user("q")], "solution": "So it is 4."}, "So it is 4."),
        ({"query": "q", "solution": "So it is 0.", "Answer": 0}, "0"),
        ({"prompt": [user("q")], "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 0}}, None),
    ],
)
def test_each_layout_gives_the_question_without_its_answer(row, reference):
    assert read(row) == (PROMPT, reference)


def test_gsm8k_needs_only_its_question_named():
    assert read({"question": "q", "answer": "So.\n#### 4"}, question="instruction") == (PROMPT, "So.\n#### 4")


def test_the_last_question_may_be_in_the_completion():
    row = {"prompt": [user("h")], "completion": [assistant("a"), user("q"), assistant("b")]}
    assert read(row) == ("<s>user h</s><s>assistant a</s>" + PROMPT, "b")


def test_plain_text_is_continued():
    assert read({"text": "Once upon"}) == ("Once upon", None)
    assert read({"prompt": "2 + 2 =", "completion": " 4"}) == ("2 + 2 =", " 4")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "How many are there?", "answer": "4"}, "--columns question=instruction"),
        ({"instruction": "q", "context": "The tide turns twice."}, "`context` would be left out"),
        ({"messages": [assistant("a")]}, "no question"),
        ({"prompt": [user("q"), assistant("It is")]}, "cannot be continued"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        read(row)


def test_only_the_rewards_get_the_columns():
    """TRL tells a conversation by any one of `prompt`, `chosen` and some more keys, as Python's hash chooses."""
    row = {"instruction": "q", "chosen": "a", "rejected": "b", "Level": 3}
    collator = GrpoCollator(chats.tokenizer(chats.PLAIN_TEMPLATE))
    assert collator.for_trl(row) == {"prompt": [user("q")], "images": []}
    assert collator.for_rewards(row) == row | {"level": 3, "reference": "a"}
