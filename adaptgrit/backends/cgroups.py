"""The memory limits of this process's control groups, by which containers and Slurm's --mem are enforced."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# By controller, which is unnamed in version 2: the file with the limit, and the key of memory that cannot be dropped.
_LAYOUTS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def cgroup_free_bytes() -> Iterator[int]:
    """What is left under each limit, from the process's own groups up to the root. Any one of them can kill it."""
    own = _own_groups()
    for controller, (limit_file, used_key) in _LAYOUTS.items():
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (CGROUP_ROOT / controller / path for path in (group, *group.parents)):
            # A group without a limit says "max", and a container sees its own group as the root.
            with suppress(OSError, ValueError, KeyError):
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit_file).read_text()) - int(usage[used_key])


def _own_groups() -> dict[str, str]:
    """Each controller's group, from lines such as "4:memory:/slurm/uid_1/job_2"."""
    lines = MEMBERSHIP_FILE.read_text().splitlines() if MEMBERSHIP_FILE.exists() else []
    fields = (line.split(":", 2) for line in lines)
    return {controller: path for _, controllers, path in fields for controller in controllers.split(",")}
