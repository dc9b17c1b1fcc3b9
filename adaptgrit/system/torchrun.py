"""Starts workers through torchrun, so that none outlives the process that asked for them.

Run as a module, this is torchrun itself, but a worker's failure becomes one line in a file instead of a traceback.
"""

import ctypes
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PARENT_VARIABLE = "ADAPTGRIT_LAUNCHER_PARENT"


def start(
    module: str, argument: str, num_processes: int, failure_file: Path, defaults: dict[str, str]
) -> subprocess.Popen[bytes]:
    """Start `num_processes` workers that run `module`, with `defaults` for the environment variables that are unset.

    They get a process session of their own, so that a signal reaches them once, when it is passed on.
    """
    # The workers must find a checkout that is not installed, and no module that happens to lie in the current folder.
    root = Path(__file__).resolve().parents[2]
    paths = [str(root) if (root / "pyproject.toml").exists() else None, os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONSAFEPATH": "1"}
    variables[_PARENT_VARIABLE] = str(os.getpid())
    # After passing a signal on, torchrun would kill the workers within 30 seconds, perhaps in the middle of a save.
    defaults = defaults | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"}
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_processes}", "-m", module, argument]
    return subprocess.Popen(
        [sys.executable, "-m", __name__, str(failure_file), *options],
        env=defaults | os.environ | variables,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have died already.
    if os.getppid() != int(os.environ[_PARENT_VARIABLE]):
        os.kill(os.getpid(), signal.SIGKILL)
    os.environ[_PARENT_VARIABLE] = str(os.getpid())


def _main(failure_file: str, *options: str) -> None:
    # Until torchrun takes them over, there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    die_with_parent()
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    logging.disable()
    try:
        run(parse_args(options))
    except SignalException:
        return
    except ChildFailedError as error:
        # torchrun itself ends the others with SIGTERM.
        rank, failure = min(
            error.failures.items(), key=lambda pair: (pair[1].exitcode == -signal.SIGTERM, pair[1].exitcode)
        )
        if failure.exitcode < 0:
            Path(failure_file).write_text(f"rank {rank} was killed by {failure.signal_name()}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
