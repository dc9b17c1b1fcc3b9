"""What was written against release 0.1.0 still works. Never rewrite the files beside this one."""

import runpy
import shutil
from pathlib import Path

import pytest

from adaptgrit.cli.parser import _build_parser

HERE = Path(__file__).parent
FLAGS = {command: flags for command, *flags in map(str.split, (HERE / "flags.txt").read_text().splitlines())}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    parser = _build_parser()._subparsers._group_actions[0].choices[command]
    assert set(FLAGS[command]) <= set(parser._option_string_actions)


def test_a_program_and_a_config_file_still_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(HERE.parent / "runs" / "format-1", tmp_path / "work"))
    runpy.run_path(str(HERE / "program.py"))
    assert "refused: --train_data is missing" in capsys.readouterr().out
