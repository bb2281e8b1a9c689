"""The layouts of preferences, and the batches that DPO and KTO get of them."""

from functools import partial

import chats
import pytest
from chats import said

from hf_cp_trainer.data.preferences import DpoCollator, KtoCollator

user, assistant, system = (partial(said, role) for role in ("user", "assistant", "system"))
ASKED = [system("s"), user("h"), assistant("a"), user("q")]
PROMPT = "<s>system s</s><s>user h</s><s>assistant a</s><s>user q</s><s>assistant "
TEXTS = {"chosen": "good", "rejected": "bad"}
ANSWERS = {key: [assistant(text)] for key, text in TEXTS.items()}
WHOLE = {key: ASKED + answer for key, answer in ANSWERS.items()}


def shared(role, text):
    return {"from": role, "value": text}


def parted(collator, batch, prefix=""):
    """Each sequence's text that is not labelled, and that which is."""
    keys = ("input_ids", "attention_mask", "completion_mask")
    return [
        (collator.tokenizer.decode(ids[mask > is_answer]), collator.tokenizer.decode(ids[is_answer == 1]))
        for ids, mask, is_answer in zip(*(batch[prefix + key] for key in keys), strict=True)
    ]


def read(*rows):
    collator = DpoCollator(chats.tokenizer())
    return parted(collator, collator(rows))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, **ANSWERS},
        {"prompt": ASKED, **TEXTS},
        WHOLE,
        {**WHOLE, "prompt": "q", "prompt_id": "ab12", "messages": WHOLE["chosen"], "score_chosen": 8.0},
        {
            "conversations": [shared("system", "s"), shared("human", "h"), shared("gpt", "a"), shared("human", "q")],
            **{key: shared("gpt", text) for key, text in TEXTS.items()},
        },
        {"system": "s", "history": [["h", "a"]], "instruction": "q", "input": "", **TEXTS},
        {"system": "s", "history": [["h", "a"]], "query": "q", "response": "good", "rejected_response": "bad"},
        {"messages": WHOLE["chosen"], "rejected_response": "bad"},
        {"messages": WHOLE["chosen"], "rejected_response": "bad", "chosen": None, "rejected": None},
        {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    ],
)
def test_each_layout_labels_only_the_two_answers(row):
    assert read(row) == [(PROMPT, "good</s>"), (PROMPT, "bad</s>")]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("The sky is", " green.", " grey."),
        ("Why is it?", "\nBecause", "\nNo"),
        ("It is", " so", " so and so"),
        ("天空是", "蓝色", "绿色"),
    ],
)
def test_whole_texts_part_at_the_word_that_differs(prompt, chosen, rejected):
    expected = [(prompt, chosen + "</s>"), (prompt, rejected + "</s>")]
    assert read({"prompt": prompt, "chosen": chosen, "rejected": rejected}) == expected
    assert read({"chosen": prompt + chosen, "rejected": prompt + rejected}) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ANSWERS, "no common prompt"),
        ({"chosen": "Yes", "rejected": "Yeah"}, "no common prompt"),
        ({"prompt": ASKED, "chosen": "good", "rejected": ""}, "missing or empty"),
        ({"messages": WHOLE["chosen"], "chosen": "", "rejected": "bad"}, "missing or empty"),
        ({**WHOLE, "rejected": [user("other"), assistant("bad")]}, "part before an answer"),
        ({"messages": [system("lost"), *ASKED[1:]], **WHOLE}, "whole conversations lack"),
        ({"prompt": [user("q"), assistant("It is")], **ANSWERS}, "cannot be continued"),
        ({"question": "What is up?", **TEXTS}, "--columns question=instruction"),
        ({"messages": WHOLE["chosen"]}, "no preference"),
        ({"messages": WHOLE["chosen"], "label": "maybe"}, "true for a good answer"),
        ({"messages": WHOLE["chosen"], "label": True}, "--method kto"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        read(row)


def test_dpo_has_the_chosen_answers_first():
    rows = [{"prompt": "p", "chosen": f"{i}+", "rejected": f"{i}-"} for i in range(2)]
    assert [answer[:2] for _, answer in read(*rows)] == ["0+", "1+", "0-", "1-"]


def test_kto_labels_the_last_answer_and_gives_each_prompt_anothers():
    collator = KtoCollator(chats.tokenizer())
    batch = collator(
        [{"messages": WHOLE["rejected"], "label": False}, {"instruction": "i", "output": "o", "kto_tag": "true"}]
    )
    other = "<s>user i</s><s>assistant "
    assert batch["label"].tolist() == [False, True]
    assert parted(collator, batch) == [(PROMPT, "bad</s>"), (other, "o</s>")]
    assert parted(collator, batch, "KL_") == [(PROMPT, "o</s>"), (other, "bad</s>")]
