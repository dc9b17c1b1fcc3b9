from types import SimpleNamespace

import pytest

from adaptgrit.reporting import display
from adaptgrit.utils.progress import track


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "Writing: 3 of 7, 0:01:40 left\nWriting: 6 of 7, 0:00:25 left\n"),
        ({"only_warnings": True}, ""),
        ({"quiet": True}, ""),
    ],
)
def test_a_log_file_gets_a_line_a_minute_of_a_long_loop(options, expected, monkeypatch, capsys):
    clock = SimpleNamespace(now=1000, monotonic=lambda: clock.now)
    monkeypatch.setattr(display, "time", clock)
    with display.Display(**options).showing():
        for _ in track(range(7), "Writing"):
            clock.now += 25
    assert capsys.readouterr().err == expected
