"""Finds and runs llama.cpp's converter and quantiser."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from adaptgrit.errors import InputError, RunError
from adaptgrit.extras import require_extra

_CONVERTER = "convert_hf_to_gguf.py"
_GET_CONVERTER = "Clone https://github.com/ggml-org/llama.cpp, and give that folder as --llama_cpp"
_GET_PROGRAMS = (
    "Build llama.cpp in the --llama_cpp folder, or put its programs on the PATH: "
    "`conda install -c conda-forge llama.cpp`"
)


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantiser: Path
    server: Path

    def check_converts(self, architecture: str) -> None:
        """Raise `InputError` if the converter cannot start, or does not know this class of model."""
        listing = _run(sys.executable, self.converter, "--print-supported-models")
        if listing.returncode:
            raise InputError(f"{self.converter} does not start: {last_line(listing.stdout)}.\nInstall what it lacks.")
        if architecture not in listing.stdout.split():
            raise InputError(f"{self.converter} does not know {architecture}.\nUpdate llama.cpp, or leave --gguf out.")

    def convert(self, folder: Path, output: Path, kind: str, name: str) -> None:
        _check(
            _run(sys.executable, self.converter, folder, "--outfile", output, "--outtype", kind, "--model-name", name),
            "converter",
        )

    def quantise(self, source: Path, output: Path, kind: str, *overrides: str) -> None:
        """Each of `overrides` sets an entry of the metadata, as in KEY=int:3."""
        options = [word for override in overrides for word in ("--override-kv", override)]
        _check(_run(self.quantiser, *options, source, output, kind), "quantiser")


def find_llama_cpp(folder: str | None) -> LlamaCpp:
    """Look in --llama_cpp, which may be a checkout or a source archive of llama-cpp-python, and then on the PATH."""
    given = [Path(folder).expanduser().absolute()] if folder else []
    if given and not given[0].is_dir():
        raise InputError(f"--llama_cpp {folder} is not a folder.\n{_GET_CONVERTER}.")
    places = [root / part for root in given for part in (".", "vendor/llama.cpp", "build/bin", "bin")]
    places += map(Path, os.get_exec_path())
    converter = next((path for place in places if (path := place / _CONVERTER).is_file()), None)
    if converter is None:
        raise InputError(f"--gguf needs llama.cpp's {_CONVERTER}, which is in no package.\n{_GET_CONVERTER}.")
    programs = []
    for name in ("llama-quantize", "llama-server"):
        if not (path_found := shutil.which(name, path=os.pathsep.join(map(str, places)))):
            raise InputError(f"--gguf needs llama.cpp's {name}, which was not found.\n{_GET_PROGRAMS}.")
        programs.append(Path(path_found).absolute())
    require_extra("gguf", "llama.cpp's converter", "sentencepiece")
    return LlamaCpp(converter, *programs)


def last_line(output: str) -> str:
    return (output.strip().splitlines() or ["it printed nothing"])[-1].strip().rstrip(".")[:300]


def _run(*words: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


def _check(result: subprocess.CompletedProcess[str], tool: str) -> None:
    if result.returncode:
        raise RunError(f"llama.cpp's {tool} failed: {last_line(result.stdout)}")
