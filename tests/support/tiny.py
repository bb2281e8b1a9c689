"""A tokenizer and a processor for the zoo's models, made without a download."""

import tokenizers
import transformers
from zoo import IMAGE, VOCAB

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.content is string %}{{ m.content }} {% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<' + p.type + '>' }} {% endfor %}{% endif %}</s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = {0: "<pad>", 1: "<unk>", 2: "</s>", 3: "user", 4: "assistant", IMAGE: "<image>"}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({words.get(i, f"w{i}"): i for i in range(VOCAB)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", eos_token="</s>", chat_template=TEMPLATE,
        extra_special_tokens={"image_token": "<image>"},
    )  # fmt: skip


def llava_processor():
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    return transformers.LlavaProcessor(images, tokenizer(), 4, "default", TEMPLATE, num_additional_image_tokens=1)


def sentence(seed, length):
    return " ".join(f"w{10 + (seed * 37 + i * i) % 200}" for i in range(length))


def turn(role, seed, length):
    return [{"role": role, "content": sentence(seed, length)}]
