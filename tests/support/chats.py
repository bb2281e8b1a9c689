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


def processor():
    """An image takes four tokens."""
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    return transformers.LlavaProcessor(images, tokenizer(), 4, "default", TEMPLATE, num_additional_image_tokens=1)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def write(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def marked(file, reader=None, **options):
    """Each row's text, with what is labelled in braces."""
    collator, texts = ChatCollator(reader or tokenizer(), **options), []
    for example in map(collator.encode, read_chats(file)):
        pairs = list(zip(example["input_ids"].tolist(), example["labels"].tolist(), strict=True))
        assert all(label in (token, -100) for token, label in pairs)
        runs = [(is_on, [token for token, _ in run]) for is_on, run in groupby(pairs, lambda x: x[1] != -100)]
        texts.append("".join(("{%s}" if is_on else "%s") % collator.tokenizer.decode(ids) for is_on, ids in runs))
    return texts
