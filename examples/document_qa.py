"""A small set of questions about multi-page delivery notes, drawn on the spot."""

import random
from typing import Any

from PIL import Image, ImageDraw, ImageFont

PAGE_PIXELS, PAGES = 256, 3
CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Delhi")
GOODS = ("tea", "rope", "glass", "paper", "salt", "wool")
# A quarter of SmolVLM's usual pixels for each page, so that a CPU can train on them.
SMALL_SMOLVLM_IMAGES = {
    "do_image_splitting": False,
    "size": {"longest_edge": PAGE_PIXELS},
    "max_image_size": {"longest_edge": PAGE_PIXELS},
    "image_seq_len": 16,
}


def draw_page(lines: list[str]) -> Image.Image:
    page = Image.new("RGB", (PAGE_PIXELS, PAGE_PIXELS), "white")
    pen = ImageDraw.Draw(page)
    pen.rectangle((6, 6, PAGE_PIXELS - 7, PAGE_PIXELS - 7), outline="gray", width=2)
    pen.multiline_text((22, 28), "\n".join(lines), fill="black", font=ImageFont.load_default(32), spacing=20)
    return page


def make_rows(count: int, pages: int = PAGES) -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for _ in range(count):
        facts = list(
            zip(rng.sample(CITIES, pages), rng.sample(GOODS, pages), rng.sample(range(2, 99), pages), strict=True)
        )
        images = [
            draw_page([f"Page {i}", f"To: {c}", f"Item: {g}", f"Boxes: {n}"]) for i, (c, g, n) in enumerate(facts, 1)
        ]
        city, goods, boxes = facts[page := rng.randrange(pages)]
        question = [*({"type": "image"} for _ in images), {"type": "text", "text": f"What goes to {city}?"}]
        answer = f"Page {page + 1} lists {boxes} boxes of {goods}."
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": images})
    return rows
