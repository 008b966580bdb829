import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from ivrasv.errors import InputError
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.experts.onnx_expert import FrontEnd
from ivrasv.voice.recipe import Recipe
from ivrasv.voice.verifier import Verifier
from tests.support.networks import EMBEDDING_SIZE, build_tiny_network, write_recipe

NETWORK = build_tiny_network()
WESPEAKER_URL_PATH = "/Wespeaker/wespeaker-voxceleb-campplus-LM/resolve/main/voxceleb_CAM++_LM.onnx"
LOAD_ENSEMBLE_SCRIPT = """
import sys
from ivrasv.speech.pack import LanguagePack
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.recipe import Recipe
ExpertEnsemble(Recipe.load(sys.argv[1]), LanguagePack.load())
"""


@pytest.fixture
def load_expert(verifier, tmp_path):
    def load_expert(content=NETWORK, pinned_content=NETWORK, **options):
        if content is not None:
            (tmp_path / "tiny.onnx").write_bytes(content)
        recipe_path = write_recipe(tmp_path, pinned_content, model='"tiny.onnx"', **options)
        return ExpertEnsemble(Recipe.load(recipe_path), verifier.pack).experts["large"]

    return load_expert


@pytest.mark.slow
def test_tokens_share_one_speaker_dependent_embedding(load_expert, render_answer):
    expert = load_expert()
    john, cori = RecordedVoice.load_bundled("john"), RecordedVoice.load_bundled("cori")
    reference, same_speaker, other_speaker = (
        np.array(expert.observe(render_answer(voice, "40719"))) for voice in (john, john, cori)
    )
    assert reference.shape == (5, 1 + EMBEDDING_SIZE)
    assert (reference == reference[0]).all()
    assert np.linalg.norm(reference - same_speaker) < np.linalg.norm(reference - other_speaker)


def test_front_end_output_follows_options():
    tone = np.float32(0.1 * np.sin(2 * np.pi * 1000 * np.arange(8000) / 8000))
    frames = FrontEnd(rate=8000, bands=23, subtract="nothing")(tone)
    # 1,000 Hz is 1,000 mel, and the 23 bands are spaced 88 mel apart from 32 mel.
    assert (frames.shape, frames[0, 50].argmax()) == ((1, 98, 23), 10)
    assert np.abs(FrontEnd()(tone).mean(axis=1)).max() < 1e-3
    assert np.array_equal(FrontEnd(input="bands")(tone)[0], FrontEnd()(tone)[0].T)
    assert FrontEnd(input="waveform")(tone).shape == (1, 16000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"content": None}, "tiny.onnx: cannot read the recipe's model: No such file"),
        ({"content": build_tiny_network(seed=1)}, "is not the pinned model"),
        ({"pinned_content": None}, f'is not pinned.*sha256 = "{hashlib.sha256(NETWORK).hexdigest()}"'),
        ({"pinned_content": None, "sha256": '"abc"'}, "options.sha256"),
        ({"content": b"<html>", "pinned_content": b"<html>"}, "is not an ONNX model"),
        ({"front_end": "{ bands = 40 }"}, "is incompatible with `front_end`"),
        ({"front_end": "{ bins = 40 }"}, "front_end.bins"),
        ({"output": '"logits"'}, "is incompatible with `front_end` or `output`"),
        ({"output": '"hidden"'}, "depends on the length of the speech"),
    ],
)
def test_misconfigured_model_fails_at_load(load_expert, arguments, message):
    with pytest.raises(InputError, match=message):
        load_expert(**arguments)


@pytest.mark.slow
def test_recipe_without_background_fails_at_load(tmp_path):
    (tmp_path / "tiny.onnx").write_bytes(NETWORK)
    with pytest.raises(InputError, match=r"large-digits\.safetensors: cannot read the background"):
        Verifier.load(write_recipe(tmp_path, NETWORK, model='"tiny.onnx"'))


@pytest.mark.slow
def test_signature_changes_with_model_or_front_end(load_expert):
    other_network = build_tiny_network(seed=1)
    experts = [
        load_expert(),
        load_expert(other_network, other_network),
        load_expert(front_end='{ window = "povey" }'),
    ]
    assert len({expert.signature for expert in experts}) == 3


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` with the headers that the Hugging Face Hub client expects."""

    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        self.wfile.write(self.send_file_headers())

    def send_file_headers(self):
        self.server.request_count += 1
        content = self.server.files.get(self.path.replace("%2B", "+"))
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("X-Repo-Commit", hashlib.sha1(content).hexdigest())
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.files = {}
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load_from_hub(hub, directory, pinned_content):
    """Load the `large` recipe, and return the error message or "".

    It runs in a subprocess, because the Hub client reads its environment only at import.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and "proxy" not in name.lower()
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(directory / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
    }
    command = [sys.executable, "-c", LOAD_ENSEMBLE_SCRIPT, write_recipe(directory, pinned_content)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return process.stderr.splitlines()[-1] if process.returncode else ""


@pytest.mark.slow
def test_hub_model_is_downloaded_only_once(hub, tmp_path):
    assert "cannot download the model" in load_from_hub(hub, tmp_path, NETWORK)
    hub.files[WESPEAKER_URL_PATH] = NETWORK
    assert load_from_hub(hub, tmp_path, NETWORK) == ""
    request_count = hub.request_count
    assert load_from_hub(hub, tmp_path, NETWORK) == ""
    assert hub.request_count == request_count


@pytest.mark.slow
def test_hub_model_loads_only_if_it_matches_pinned_hash(hub, tmp_path):
    hub.files[WESPEAKER_URL_PATH] = NETWORK
    newer_network = build_tiny_network(seed=1)
    assert "is not the pinned model" in load_from_hub(hub, tmp_path, newer_network)
    hub.files[WESPEAKER_URL_PATH] = newer_network
    assert load_from_hub(hub, tmp_path, newer_network) == ""
