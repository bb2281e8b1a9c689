"""Videos whose frames show their own time, and small forms of real video processors."""

from fractions import Fraction

import av
import chats
import numpy as np
import transformers

TEMPLATE = chats.TEMPLATE.replace("'<image>'", "'<' + p.type + '>'")
LOSSLESS = ("libx264rgb", {"qp": "0", "preset": "ultrafast", "g": "10"})
SIZE = (56, 84)


def clock(seconds, size=SIZE):
    """Its red is the whole seconds and its green the hundredths. Its top left corner is blue."""
    frame = np.zeros((*size, 3), np.uint8)
    frame[..., :2] = divmod(round(seconds * 100), 100)
    frame[: size[0] // 4, : size[1] // 4, 2] = 255
    return frame


def time_on(red, green):
    return round(float(red)) + round(float(green)) / 100


def film(
    path,
    seconds=4,
    fps=10,
    times=None,
    frames=None,
    codec=LOSSLESS,
    rotation=0,
    sound=None,
    options=None,
    is_mirrored=False,
):
    """Write clocks, or `frames`, at a steady rate or at `times`. `sound` is samples at 16 kHz."""
    times = np.arange(round(seconds * fps) if frames is None else len(frames)) / fps if times is None else times
    frames = [clock(time - times[0]) for time in times] if frames is None else frames
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec[0], rate=fps, options=codec[1])
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "rgb24" if codec[0] == "libx264rgb" else "yuv420p"
        tick = Fraction(1, fps if np.allclose(np.diff(times), 1 / fps) else 1000)
        stream.codec_context.time_base = tick
        if rotation or is_mirrored:
            stream.set_display_rotation(rotation, hflip=is_mirrored)
        if sound is not None:
            track = file.add_stream("pcm_f32le", rate=16000, layout="mono")
            samples = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "flt", "mono")
            samples.sample_rate = 16000
            samples.pts = 0
            file.mux([*track.encode(samples), *track.encode()])
        for time, pixels in zip(times, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = round(time / tick)
            frame.time_base = tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)


def processor(family):
    """Pixels keep their values from 0 to 255, so that a clock can be read. No processor gets a rule of sampling but
    SmolVLM2's, as in the published checkpoints."""
    tokenizer = chats.tokenizer(TEMPLATE)
    names = ["video", "audio", "vision_start", "vision_end", "vision_bos", "vision_eos", "audio_bos", "audio_eos"]
    tokenizer.add_tokens([f"<{name}>" for name in [*names, "end_of_utterance"]], special_tokens=True)
    tokenizer._set_model_specific_special_tokens({f"{name}_token": f"<{name}>" for name in names})
    raw = {"do_normalize": False, "do_rescale": False}
    if family == "smolvlm2":
        sampling = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 64}}
        videos = transformers.SmolVLMVideoProcessor(video_sampling=sampling, max_image_size={"longest_edge": 32}, **raw)
        return transformers.SmolVLMProcessor(transformers.SmolVLMImageProcessor(), tokenizer, videos, 4, TEMPLATE)
    if family == "nemotron_omni":
        return transformers.NemotronH_Omni_Reasoning_V3Processor(
            transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(),
            transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(
                video_target_num_patches=16, norm_mean=[0.0] * 3, norm_std=[1 / 255] * 3
            ),
            tokenizer,
            transformers.ParakeetFeatureExtractor(feature_size=16),
            TEMPLATE,
        )
    images = transformers.Qwen2VLImageProcessor()
    if family == "qwen3_vl":
        size = {"shortest_edge": 4096, "longest_edge": 25165824}
        videos = transformers.Qwen3VLVideoProcessor(size=size, cap_pixels_per_frame=False, **raw)
        return transformers.Qwen3VLProcessor(images, tokenizer, videos, TEMPLATE)
    size = {"shortest_edge": 784, "longest_edge": 12845056}
    videos = transformers.Qwen2VLVideoProcessor(size=size, cap_pixels_per_frame=False, **raw)
    if family == "qwen2_5_vl":
        return transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, TEMPLATE)
    assert family == "qwen2_5_omni"
    return transformers.Qwen2_5OmniProcessor(
        images, videos, transformers.WhisperFeatureExtractor(), tokenizer, TEMPLATE
    )


def times_shown(example):
    """What the clocks in an example's pixels show, for one video."""
    if "video_grid_thw" in example:
        steps = int(example["video_grid_thw"][0, 0])
        pixels = example["pixel_values_videos"]
        colours = pixels.view(steps, len(pixels) // steps, 3, 2, -1)[:, 0, :, :, 0].transpose(1, 2)
    else:
        colours = example.get("pixel_values_videos", example.get("pixel_values"))[..., 0, 0]
    return [time_on(red, green) for red, green, _ in colours.reshape(-1, 3)]


def asking(*videos, **keys):
    """A row with these videos, whose parts have these further keys."""
    parts = [{"type": "video", "video": video, **keys} for video in videos]
    return {
        "messages": [chats.said("user", [*parts, {"type": "text", "text": "When?"}]), chats.said("assistant", "Now")]
    }
