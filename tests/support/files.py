"""Data files for the examples."""

import json
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import tiny

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "accelerate_configs"


def write_rows(folder, *contents):
    answer = {"role": "assistant", "content": tiny.sentence(1, 6)}
    rows = [{"messages": [{"role": "user", "content": content}, answer]} for content in contents]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def write_media(folder):
    import av

    PIL.Image.new("RGB", (64, 64), "red").save(folder / "a.png")
    with av.open(folder / "a.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=4)
        stream.width = stream.height = 64
        for shade in range(0, 240, 20):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), shade, np.uint8))))
        file.mux(stream.encode())
    with wave.open(str(folder / "a.wav"), "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(4000) / 5)).astype("<i2").tobytes())
    words = {"type": "text", "text": tiny.sentence(0, 5)}
    return {
        kind: [{"type": kind, "path": f"a.{end}"}, words]
        for kind, end in (("image", "png"), ("video", "mp4"), ("audio", "wav"))
    }
