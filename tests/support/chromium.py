"""Drives a real Chromium through Playwright."""

from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from ivrasv.web.dashboard.auth import DASHBOARD_PATH, SESSION_COOKIE

FAKE_DEVICE_FLAG = "--use-fake-device-for-media-stream"
DEFAULT_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
TIMEOUT_MS = 90_000
PHONE_VIEWPORT = {"width": 360, "height": 640}
MICROPHONE_RATE_HZ = 48_000

# Chromium's fake device plays one fixed file, which cannot follow a dialog. This script replaces
# getUserMedia with a stream of background noise, into which `playIntoMicrophone` mixes base64 float32 audio.
SCRIPTED_MICROPHONE = """
navigator.mediaDevices.getUserMedia = async () => {
  const context = new AudioContext();
  const microphone = context.createMediaStreamDestination();
  const playSamples = (samples, loop) => {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: 48000 });
    buffer.copyToChannel(Float32Array.from(samples), 0);
    const source = new AudioBufferSourceNode(context, { buffer, loop });
    source.connect(microphone);
    source.start();
  };
  playSamples(Array.from({ length: 48000 }, () => (Math.random() - 0.5) / 300), true);
  window.playIntoMicrophone = (base64) => {
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    playSamples(new Float32Array(bytes.buffer));
  };
  return microphone.stream;
};
"""


@contextmanager
def launch_chromium(playwright, chromium_path, *flags):
    with closing(
        playwright.chromium.launch(executable_path=chromium_path, args=[*DEFAULT_FLAGS, *flags])
    ) as browser:
        yield browser


@contextmanager
def open_browser_page(browser, origin, *, session_token=None, allow_network_errors=False, **context_options):
    """Yield a page in a new context, whose base URL is the dashboard at `origin`.

    On exit, assert that the page logged no error and sent no request to another origin.
    """
    dashboard_url = f"{origin}/dashboard/"
    errors = []

    def record_console_error(message):
        if message.type == "error" and not allow_network_errors:
            errors.append(message.text)

    def record_cross_origin_request(request):
        if not request.url.startswith(origin):
            errors.append(request.url)

    with closing(browser.new_context(base_url=dashboard_url, **context_options)) as context:
        context.set_default_timeout(TIMEOUT_MS)
        if session_token:
            cookie = {"name": SESSION_COOKIE, "value": session_token, "path": DASHBOARD_PATH}
            context.add_cookies([cookie | {"domain": urlsplit(origin).hostname}])
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", record_console_error)
        page.on("request", record_cross_origin_request)
        yield page
        assert errors == []


def click_button(page, name):
    """Click the submit button `name`, and wait for the next page."""
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()
