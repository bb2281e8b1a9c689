"""The check reports all bad rows by cause, or leaves them out."""

import json
import random

import chats
import PIL.Image
import pytest
from chats import said
from test_layouts import SAME

from hf_cp_trainer import ChatCollator, read_chats
from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.files import open_rows
from hf_cp_trainer.data.survey import Survey, Surveyor


def test_workers_survey_as_one_process_does():
    rows = read_chats([{"text": "a" * (1 + i % 50), "id": i} for i in range(200)])
    surveyor = Surveyor(rows, ChatCollator(chats.tokenizer(), max_length=50), drops_long_rows=True)
    alone = surveyor.part(range(200))
    assert surveyor.survey(range(200), has_media=False, shows_progress=False) == alone
    assert alone.dropped == [49, 99, 149, 199] and alone.ignored == {"id": 196}
    assert Survey.from_json(json.loads(json.dumps(alone.to_json())), rows) == alone


def test_all_ranks_bad_rows_are_reported_by_cause_or_skipped(tmp_path):
    def picture(name):
        return json.dumps({"instruction": "<image>", "output": "Me", "images": [name]})

    lines = [
        '{"text": "a"}',
        picture("x.png"),
        '{"text": ',
        picture("other/y.jpg"),
        '{"text": "b"}',
        '{"id": 6, "text": ',
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    rows = open_rows(tmp_path / "rows.jsonl", None, "train", None, None, Columns())

    def survey(skips):
        surveyor = Surveyor(rows, ChatCollator(chats.processor()), skips_bad_rows=skips)
        return Survey.joined(surveyor.part(range(rank, 6, 3)) for rank in range(3))

    with pytest.raises(RowError) as raised:
        survey(skips=False)
    missing, broken = str(raised.value).splitlines()
    assert missing.startswith("Row 2 of") and "x.png does not exist" in missing and "1 other row(s): 4." in missing
    assert broken.startswith("Row 3 of") and "not JSON" in broken and "1 other row(s): 6." in broken
    assert survey(skips=True).kept_rows == [0, 4] and list(survey(skips=True).bad_rows) == [1, 2, 3, 5]


def mutated(value, draw):
    """With one value somewhere inside replaced."""
    if isinstance(value, dict) and value and draw.random() < 0.9:
        key = draw.choice(list(value))
        return value | {key: mutated(value[key], draw)}
    if isinstance(value, list) and value and draw.random() < 0.9:
        place = draw.randrange(len(value))
        return [*value[:place], mutated(value[place], draw), *value[place + 1 :]]
    return draw.choice(
        [None, True, 0, 1.5, "", "x", "[", "{}", [], [None], [[]], ["x"], {}, {"a": 1}, [said("user", "x")]]
    )


def test_a_row_with_any_value_changed_is_read_or_reported(tmp_path):
    PIL.Image.new("RGB", (16, 16)).save(tmp_path / "p.png")
    draw = random.Random(0)
    good = [row for rows in SAME.values() for row in rows]
    rows = read_chats([mutated(draw.choice(good), draw) for _ in range(1000)], media_dir=tmp_path)
    survey = Surveyor(rows, ChatCollator(chats.processor())).part(range(1000))
    assert len(survey.kept_rows) > 100 and len(survey.kept_rows) + len(survey.bad_rows) == 1000
