"""The files of a whole run: a random model of Qwen3-4B's shape with its processor, and a data set of text or video."""

import json
import random
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import av
import numpy as np
import tokenizers
import torch
import transformers

PACK_LENGTH = 32768
CHATS = 600
VIDEOS = 12
QUESTIONS = 8  # on each video, in the data set that has several
MEDIA_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|vision_start|><|video_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_files(folder: Path, kind: str, shrink: int) -> None:
    """Write `model` and `data.jsonl`. `shrink` divides the sizes, to try the run without a GPU."""
    folder.mkdir(parents=True, exist_ok=True)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))  # real text that every machine has
    text = "".join(file.read_text(errors="ignore") for file in sources).replace("<", "(")
    tokenizer = _tokenizer(text)
    decoder = {
        "hidden_size": 2560 // shrink, "intermediate_size": 9728 // shrink, "num_hidden_layers": max(1, 36 // shrink),
        "num_attention_heads": max(8, 32 // shrink), "num_key_value_heads": 8, "head_dim": 128,
        "vocab_size": max(len(tokenizer), 151936 // shrink), "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
    }  # fmt: skip
    if kind == "text":
        processor: Any = tokenizer
        config = transformers.Qwen3Config(**decoder)
        rows = _chats(text, PACK_LENGTH // shrink)
    else:
        processor, config = _video_model(tokenizer, decoder, shrink)
        rows = _videos(folder, text, shrink, QUESTIONS if kind == "questions" else 1)
    auto = transformers.AutoModelForCausalLM if kind == "text" else transformers.AutoModelForImageTextToText
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _tokenizer(text: str) -> transformers.PreTrainedTokenizerFast:
    core = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>", *MEDIA_TOKENS.values()]
    core.train_from_iterator([text[:1_000_000]], 4000, special_tokens=special, show_progress=False)
    core = tokenizers.Tokenizer.from_str(core.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)


def _chats(text: str, pack_length: int) -> list[dict[str, Any]]:
    """Log-normal lengths with a median of about 3,000 tokens. A turn has about 400."""
    draw = random.Random(0)
    characters = min(1200, pack_length // 4)
    rows = []
    for _ in range(CHATS):
        answers = max(1, int(min(draw.lognormvariate(8.0, 1.3), 0.6 * pack_length) / 800))
        messages = []
        for role in ("user", "assistant") * answers:
            start = draw.randrange(len(text) - characters)
            messages.append({"role": role, "content": text[start : start + characters].strip()})
        rows.append({"messages": messages})
    return rows


def _video_model(tokenizer: Any, decoder: dict[str, Any], shrink: int) -> tuple[Any, Any]:
    """Return the processor and the config. A video takes about `PACK_LENGTH` tokens."""
    depth = max(1, 24 // shrink)
    tower = {
        "depth": depth, "hidden_size": max(64, 1024 // shrink), "intermediate_size": 4096 // shrink,
        "deepstack_visual_indexes": [number for number in (5, 11, 17) if number < depth],
        "out_hidden_size": decoder["hidden_size"],
    }  # fmt: skip
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in MEDIA_TOKENS.items()}
    images = transformers.Qwen2VLImageProcessor(patch_size=16)
    pixels = {"shortest_edge": 4096, "longest_edge": PACK_LENGTH // shrink * 2048}
    frames = transformers.Qwen3VLVideoProcessor(size=pixels)
    processor = transformers.Qwen3VLProcessor(images, tokenizer, frames, chat_template=TEMPLATE)
    return processor, transformers.Qwen3VLConfig(text_config=decoder, vision_config=tower, **ids)


def _videos(folder: Path, text: str, shrink: int, questions: int) -> list[dict[str, Any]]:
    """Each row has two minutes of 720p H.264 at 30 frames a second, with a key frame every two seconds."""
    scene = np.random.default_rng(0).integers(0, 255, (120, 400, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(folder / "0.mp4", "w") as file:
        options = {"preset": "veryfast", "g": "60"}
        stream = file.add_stream("libx264", 30, options, width=1280, height=720, bit_rate=2**21)
        for number in range(30 * 120 // shrink):
            view = scene[number % 240 :][:720, number % 1900 :][:, :1280]  # the camera pans
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(view), "rgb24")))
        file.mux(stream.encode())
    rows = []
    for number in range(VIDEOS):
        if number:
            shutil.copy(folder / "0.mp4", folder / f"{number}.mp4")
        for asked in range(questions):
            start = 400 * (number * questions + asked)
            question = {"role": "user", "content": f"Video {number}: <video>{asked}. What moves?"}
            answer = {"role": "assistant", "content": text[start : start + max(40, 400 // shrink)]}
            rows.append({"messages": [question, answer], "videos": [f"{number}.mp4"]})
    return rows
