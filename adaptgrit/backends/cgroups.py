"""Reads this process's cgroup memory limits, which is how containers and Slurm's --mem restrict memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# For each controller (unnamed in cgroup v2): the file that holds the limit, and the key in memory.stat for the memory
# that the kernel cannot reclaim.
_LAYOUTS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes left under each memory limit, from the process's cgroups up to the root.

    Exceeding any one of these limits can get the process killed.
    """
    cgroups = _process_cgroups()
    for controller, (limit_file, used_key) in _LAYOUTS.items():
        group = Path(cgroups.get(controller, "").lstrip("/"))
        for folder in (CGROUP_ROOT / controller / path for path in (group, *group.parents)):
            # Skip a cgroup that has no limit (its file says "max") or no folder (a container sees its cgroup as the
            # root).
            with suppress(OSError, ValueError, KeyError):
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit_file).read_text()) - int(usage[used_key])


def _process_cgroups() -> dict[str, str]:
    """Return this process's cgroup path for each controller, from lines such as "4:memory:/slurm/uid_1/job_2"."""
    lines = MEMBERSHIP_FILE.read_text().splitlines() if MEMBERSHIP_FILE.exists() else []
    fields = (line.split(":", 2) for line in lines)
    return {controller: path for _, controllers, path in fields for controller in controllers.split(",")}
