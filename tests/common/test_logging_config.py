from ivrasv.common.logging_config import create_console_renderer


def test_console_renderer_escapes_control_characters():
    event = {"event": "a\x1b[2J", "caller": "b\x1b[2J\nc", "keys": ["\x9b"], "exception": "one\ntwo\x1b"}

    text = create_console_renderer(colors=False)(None, "info", event)

    assert all(line.isprintable() for line in text.split("\n"))
    assert text.split("\n")[1:] == ["one", "two\\x1b"]
