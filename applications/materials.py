"""The applications' inputs, and the models that are not in their wheels. `python materials.py` fetches those."""

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

SENTENCES = [
    "Hello.",
    "The quick brown fox jumps over the lazy dog.",
    "A compiler turns a model into one native library, which then runs wherever the C library does.",
]
TABLE = [["Model", "Layers", "Time"], ["Alpha", "18", "27.1"], ["Beta", "50", "69.3"], ["Gamma", "12", "230"]]


def minilm():
    """A folder with all-MiniLM-L6-v2."""
    for name in (
        "onnx/model.onnx",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "config.json",
    ):
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    return path.removesuffix("/config.json")


def piper_voice():
    model = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{model}.json")
    return hf_hub_download("rhasspy/piper-voices", model)


def kokoro_model():
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")


def lettering(lines, size, margin=10):
    """Lines of black text on white, just large enough for them."""
    font, text = ImageFont.load_default(size), "\n".join(lines)
    *_, width, height = ImageDraw.Draw(Image.new("RGB", (1, 1))).multiline_textbbox((0, 0), text, font, spacing=size)
    image = Image.new("RGB", (int(width) + 2 * margin, int(height) + 2 * margin), "white")
    ImageDraw.Draw(image).multiline_text((margin, margin), text, "black", font, spacing=size)
    return image


def table():
    """A picture of `TABLE`, and the corners, text and confidence of each cell, as an OCR engine would give them."""
    image, font, cells = Image.new("RGB", (500, 220), "white"), ImageFont.load_default(22), []
    draw = ImageDraw.Draw(image)
    for row, texts in enumerate(TABLE):
        for column, text in enumerate(texts):
            x, y = 10 + 160 * column, 10 + 50 * row
            draw.rectangle((x, y, x + 160, y + 50), outline="black", width=2)
            draw.text((x + 15, y + 12), text, "black", font)
            left, top, right, bottom = draw.textbbox((x + 15, y + 12), text, font)
            cells.append([[[left, top], [right, top], [right, bottom], [left, bottom]], text, 1.0])
    return image, cells


def page():
    image = Image.new("RGB", (760, 1000), "white")
    image.paste(lettering(["Running models quickly"], 36), (170, 40))
    image.paste(lettering([SENTENCES[2]] * 8, 14), (60, 130))
    image.paste(table()[0], (130, 420))
    image.paste(lettering([f"{SENTENCES[1]} {SENTENCES[1]}"] * 8, 14), (60, 690))
    return image


def speech():
    """Two sentences among silences, at 16 kHz. Piper speaks them on onnxruntime, so both engines hear the same."""
    return np.load("speech.npy")


def _record_speech():
    from piper import PiperVoice, SynthesisConfig
    from scipy.signal import resample_poly

    voice, silence = PiperVoice.load(piper_voice()), np.zeros(16000, np.float32)
    parts = [silence]
    for chunk in voice.synthesize(f"Alexa, what is the weather? {SENTENCES[1]}", SynthesisConfig(None, 1, 0, 0)):
        parts += [resample_poly(chunk.audio_float_array, 16000, chunk.sample_rate) / 2, silence]
    np.save("speech.npy", np.concatenate(parts).astype(np.float32))


if __name__ == "__main__":
    minilm()
    kokoro_model()
    _record_speech()
