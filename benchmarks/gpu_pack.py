"""Packs, as wheels, what a GPU machine without a network lacks. `benchmarks.gpu_check --pack` installs them there.

That machine must have torch, Triton, transformers, accelerate, pytest and the usual scientific packages, which are too
large to carry. This module uses the standard library alone, since it runs before anything is installed.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# In the versions of constraints.txt. The last two are what datasets needs, within its own bounds.
PACKAGES = ["bitsandbytes", "bm25s", "cachetools", "datasets", "liger-kernel", "peft", "sentence-transformers", "trl"]
PACKAGES += ["dill==0.4.1", "multiprocess==0.70.19"]
# bitsandbytes' tag, which pip matches exactly. The other wheels are pure Python.
PLATFORM = "manylinux_2_24_x86_64"
# For the wheels and the checkout together.
MAX_BYTES = 64 * 2**20


def download(folder: Path, python_version: str) -> None:
    """Replace the wheels in `folder`, once all the new ones have arrived. Two versions of one would stop pip."""
    options = ["--no-deps", "--only-binary=:all:", "--platform", PLATFORM, "--python-version", python_version]
    with tempfile.TemporaryDirectory() as staging:
        _pip("download", *options, "--constraint", ROOT / "constraints.txt", "--dest", Path(staging), *PACKAGES)
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in folder.glob("*.whl"):
            wheel.unlink()
        for wheel in Path(staging).glob("*.whl"):
            shutil.move(wheel, folder)


def install(folder: Path, site: Path, seconds: float | None = None) -> None:
    """Install the pack into `site`, for PYTHONPATH. It needs no network, and leaves the machine's Python as it is."""
    if not (wheels := sorted(folder.glob("*.whl"))):
        raise SystemExit(f"{folder} holds no wheels. Run `make gpu-pack` where there is a network, and copy it here.")
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--disable-pip-version-check"]
    _pip("install", *options, "--target", site, *wheels, seconds=seconds)


def checkout_bytes() -> int:
    """The size of the files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout.split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def _pip(*words: str | Path, seconds: float | None = None) -> None:
    try:
        status = subprocess.call([sys.executable, "-m", "pip", "--quiet", *words], timeout=seconds)
    except subprocess.TimeoutExpired:
        raise SystemExit(f"pip did not {words[0]} the pack within {seconds:.0f} seconds.") from None
    if status:
        raise SystemExit(f"pip could not {words[0]} the pack. Its own message stands above.")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=ROOT / "build" / "gpu-pack")
    parser.add_argument("--python_version", default="3.12", help="that of the GPU machine")
    arguments = parser.parse_args(words)
    download(arguments.output_dir, arguments.python_version)
    sizes = [wheel.stat().st_size for wheel in arguments.output_dir.glob("*.whl")]
    total = sum(sizes) + checkout_bytes()
    print(f"{arguments.output_dir}: {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB.")
    print(f"With the checkout, that is {total / 2**20:.1f} MiB.")
    if total > MAX_BYTES:
        raise SystemExit(f"That is over the limit of {MAX_BYTES // 2**20} MiB. Remove large files from the checkout.")


if __name__ == "__main__":
    main()
