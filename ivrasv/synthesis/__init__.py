"""Speech synthesis for prompts and demo voices."""
