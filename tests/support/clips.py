"""The bundled prompts, as the softphone detects them."""

from functools import cache

import numpy as np

from ivrasv.dialog.prompts import PROMPTS_DIRECTORY, PromptSet
from ivrasv.softphone.prompt_detector import PromptDetector, PromptTemplates
from ivrasv.speech.pack import LanguagePack


@cache
def load_prompt_templates(pack="en"):
    return PromptTemplates(PromptSet.load(LanguagePack.load(pack).directory / PROMPTS_DIRECTORY))


def detect_clip_names(audio, chunk_size=480):
    """Return the names of the English prompt clips in `audio`, fed in chunks of `chunk_size` samples."""
    detector = PromptDetector(load_prompt_templates())
    chunks = np.split(audio, range(chunk_size, len(audio), chunk_size))
    return [detection.name for chunk in chunks for detection in detector.feed(chunk)]
