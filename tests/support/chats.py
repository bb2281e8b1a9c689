"""A tokenizer of bytes with a template that has tools, reasoning and media, so that labels can be read as text."""

import json
from itertools import groupby

import tokenizers
import transformers

from hf_cp_trainer import ChatCollator, read_chats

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
    return ["".join(f"{{{x}}}" if is_on else x for is_on, x in _runs(collator, row)) for row in read_chats(data)]


def labelled(row, reader):
    return [text for is_on, text in _runs(ChatCollator(reader), row) if is_on]


def _runs(collator, row):
    example = collator.encode(row)
    pairs = list(zip(example["input_ids"].tolist(), example["labels"].tolist(), strict=True))
    assert all(label in (token, -100) for token, label in pairs)
    for is_on, run in groupby(pairs, lambda x: x[1] != -100):
        yield is_on, collator.tokenizer.decode([token for token, _ in run])
