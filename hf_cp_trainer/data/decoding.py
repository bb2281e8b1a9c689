"""Fetching media, and decoding images and sound. PyAV decodes the sound, since it brings its own FFmpeg."""

import base64
import io
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from hf_cp_trainer.data.conversation import Part

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIX = r"\.(?:avif|bmp|gif|jpe?g|png|tiff?|webp)"
MEDIA_SUFFIX = rf"(?:{IMAGE_SUFFIX}|\.(?:avi|flac|m4[av]|mkv|mov|mp[34g]|ogg|opus|wav|webm))"
MEDIA_FILE = re.compile(rf"{MEDIA_SUFFIX}(\?\S*)?\Z", re.IGNORECASE)
MAX_PIXELS = 2**27  # of an image
URL_SECONDS = 20  # for a server to answer, and for a download besides what its size allows
URL_BYTES_A_SECOND = 100_000  # the slowest download


class MediaError(ValueError):
    """An image, a video or a sound cannot be read. The message names it."""


@contextmanager
def named_in_errors(kind: str, item: object) -> Iterator[None]:
    """Turn the errors of reading this item into a `MediaError` that names it."""
    try:
        yield
    except (ImportError, MemoryError, MediaError):
        raise
    except Exception as error:  # each decoder has its own classes
        name = f" {item}" if isinstance(item, str) and not item.startswith("data:") else ""
        cause = getattr(error, "strerror", None) or error
        raise MediaError(f"the {kind}{name} cannot be read ({cause}). Mend the file, or remove the row.") from error


def is_url(item: object) -> bool:
    return isinstance(item, str) and item[:8].lower().startswith(("http://", "https://", "data:"))


def media_files(part: Part) -> list[str]:
    """Return the paths of a media part's files: one, several for a list of frames, or none for bytes or a URL."""
    item = part[part["type"]]
    items = item if isinstance(item, list) else [item]
    return [path for path in items if isinstance(path, str) and not is_url(path)]


def fetched(item: str | bytes) -> str | bytes:
    """Return the bytes at a URL. A path, or bytes, stay as they are."""
    if isinstance(item, bytes) or not is_url(item):
        return item
    if item.lower().startswith("data:"):
        return base64.b64decode(item.partition(",")[2])
    started = time.monotonic()
    content = io.BytesIO()
    request = urllib.request.Request(item, headers={"User-Agent": "hf-cp-trainer"})
    with urllib.request.urlopen(request, timeout=URL_SECONDS) as response:
        while block := response.read1(2**20):
            content.write(block)
            if time.monotonic() - started > URL_SECONDS + content.tell() / URL_BYTES_A_SECOND:
                raise TimeoutError("the download timed out")
    return content.getvalue()


def open_image(source: str | bytes) -> "Image":
    """Read an image's header only."""
    import PIL.Image

    image = PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"it has {image.width * image.height:,} pixels, and the limit is {MAX_PIXELS:,}")
    return image


def read_image(item: "str | bytes | Image") -> "Image":
    """Return an image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    import PIL.Image
    import PIL.ImageOps

    with named_in_errors("image", item):
        if isinstance(item, PIL.Image.Image):
            return _in_rgb(PIL.ImageOps.exif_transpose(item))
        with open_image(fetched(item)) as image:
            return _in_rgb(PIL.ImageOps.exif_transpose(image))


def _in_rgb(image: "Image") -> "Image":
    import PIL.Image

    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow would clip
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(image: "Image") -> "Image":
    """Scale grey of 16 bits, or of floats up to 1. A value that is marked as transparent becomes white."""
    import PIL.Image

    values = np.nan_to_num(np.asarray(image))
    white = next((most for most in (1, 255) if image.mode == "F" and values.max() <= most), 65535)
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return PIL.Image.fromarray((values.clip(0, white) / white * 255).round().astype(np.uint8))


def read_sound(item: str | bytes | Mapping, rate: int) -> np.ndarray:
    """Return mono samples at `rate`, from a file or from an `array` and its `sampling_rate`."""
    import av

    from hf_cp_trainer.data.video import open_container

    resampler = av.AudioResampler("flt", "mono", rate)
    with named_in_errors("audio", item):
        if isinstance(item, Mapping):
            frames = [av.AudioFrame.from_ndarray(np.asarray(item["array"], np.float32)[None], "flt", "mono")]
            frames[0].sample_rate = item["sampling_rate"]
        else:
            with open_container(fetched(item)) as container:
                frames = list(container.decode(audio=0))
        return np.concatenate([out.to_ndarray()[0] for frame in (*frames, None) for out in resampler.resample(frame)])
