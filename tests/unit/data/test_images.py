"""Images reach the processor as a viewer shows them, from files, bytes and URLs."""

import base64
import http.server
import threading
import time

import chats
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from chats import said

from hf_cp_trainer import ChatCollator
from hf_cp_trainer.data import decoding
from hf_cp_trainer.data.decoding import read_image

GREY = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1))


def showing(image):
    return {"messages": [said("user", [{"type": "image", "image": image}]), said("assistant", "Me")]}


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparency_is_laid_on_white(tmp_path, mode):
    PIL.Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY])).convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(read_image(str(tmp_path / "a.png")), np.dstack([GREY] * 3))


def test_a_palettes_transparent_colour_is_white(tmp_path):
    PIL.Image.new("P", (4, 4)).save(tmp_path / "a.gif", transparency=0)
    assert np.asarray(read_image(str(tmp_path / "a.gif"))).min() == 255


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_sixteen_bits_are_scaled(tmp_path, name):
    PIL.Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(read_image((tmp_path / name).read_bytes()), np.dstack([GREY] * 3))


def test_floats_are_scaled_and_a_deep_transparent_value_is_white(tmp_path):
    PIL.Image.fromarray((GREY / 255).astype(np.float32)).save(tmp_path / "a.tiff")
    PIL.Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "a.png", transparency=0)
    assert np.array_equal(read_image(str(tmp_path / "a.tiff")), np.dstack([GREY] * 3))
    assert np.array_equal(read_image(str(tmp_path / "a.png")), np.dstack([np.where(GREY, GREY, 255)] * 3))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_with_too_many_pixels_is_refused_by_its_header(tmp_path):
    PIL.Image.new("1", (12_000, 12_000)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png cannot be read .*144,000,000 pixels"):
        ChatCollator(chats.processor()).read(showing(str(tmp_path / "a.png")))


def test_gemma_3s_image_tokens_are_counted_and_never_cut():
    tokenizer = chats.tokenizer()
    tokens = {"boi_token": "<image>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(tokens)
    images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
    processor = transformers.Gemma3Processor(images, tokenizer, chats.TEMPLATE, image_seq_length=256)
    row = {
        "messages": [said("user", "Hi"), said("assistant", "Hello"), *showing(PIL.Image.fromarray(GREY))["messages"]]
    }
    collator = ChatCollator(processor)
    assert torch.isin(collator.encode(row)["input_ids"], collator.media_ids).sum() == 257
    with pytest.raises(ValueError, match="A cut would lose media"):
        ChatCollator(processor, max_length=100, truncate=True).encode(row)


@pytest.fixture
def server(tmp_path):
    """Serves an image at once, after a long silence, or a byte at a time."""
    PIL.Image.fromarray(GREY).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    ended = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/silent":
                ended.wait()
                return
            self.send_response(200)
            self.end_headers()
            while self.path == "/slow" and not ended.wait(0.05):
                self.wfile.write(b"0")
            self.wfile.write(content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.handle_error = lambda *_: None
        threading.Thread(target=httpd.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{httpd.server_port}", content
        ended.set()
        httpd.shutdown()


def test_a_url_is_read_and_has_a_time_limit(server, monkeypatch):
    address, content = server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    collator = ChatCollator(chats.processor())
    data = base64.b64encode(content).decode()
    want = collator.encode(showing(PIL.Image.fromarray(GREY)))
    for image in (f"{address}/a.png", f"data:image/png;base64,{data}", {"type": "base64", "data": data}):
        torch.testing.assert_close(collator.encode(showing(image)), want, rtol=0, atol=0)
    monkeypatch.setattr(decoding, "URL_SECONDS", 0.3)
    for path in ("silent", "slow"):
        started = time.monotonic()
        with pytest.raises(ValueError, match=f"{path} cannot be read .*timed out"):
            collator.encode(showing(f"{address}/{path}"))
        assert time.monotonic() - started < 15
