"""A tokenizer of bytes with a template that has tools, reasoning and media, so that labels can be read as text."""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import tokenizers
import transformers

from hf_cp_trainer import ChatCollator, read_chats
from hf_cp_trainer.data.files import Rows

REAL = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATE = """\
{% if tools %}<s>tools {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}<s>{{ m.role }} {% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}
{%- if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}
{{- p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}
{%- for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}</s>
{%- endfor %}{% if add_generation_prompt %}<s>assistant {% endif %}"""
PLAIN_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant {% endif %}"
)


def tokenizer(template=TEMPLATE):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<image>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template, extra_special_tokens={"image_token": "<image>"}
    )


def reader(template, has_tokens=True):
    """The tokenizer with a template, or with the real one of that name, and the tokens that it spells."""
    template = template if "{" in template else (REAL / f"{template}.jinja").read_text(encoding="utf-8")
    result = tokenizer(template)
    result.bos_token = "<s>"
    if has_tokens:
        result.add_tokens(re.findall(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|<end_of_\w+>", template))
    return result


def processor(template=TEMPLATE):
    """An image takes four tokens."""
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    return transformers.LlavaProcessor(images, tokenizer(), 4, "default", template, num_additional_image_tokens=1)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def write(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def marked(data, reader=None, **options):
    """Each row's text, with what is labelled in braces."""
    collator = ChatCollator(reader or tokenizer(), **options)
    rows = data if isinstance(data, Rows) else read_chats(data)
    return ["".join(f"{{{x}}}" if is_on else x for is_on, x in _runs(collator, row)) for row in rows]


def labelled(row, reader):
    return [text for is_on, text in _runs(ChatCollator(reader), row) if is_on]


def _runs(collator, row):
    example = collator.encode(row)
    pairs = list(zip(example["input_ids"].tolist(), example["labels"].tolist(), strict=True))
    assert all(label in (token, -100) for token, label in pairs)
    for is_on, run in groupby(pairs, lambda x: x[1] != -100):
        yield is_on, collator.tokenizer.decode([token for token, _ in run])
