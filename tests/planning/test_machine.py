"""The host's memory, under the limits of a container or a Slurm job."""

import pathlib

import pytest
import torch

from adaptgrit.planning.forecast import this_machine
from adaptgrit.utils.sizes import MIB

JOB = "slurm/job_7"
VERSION_2 = {
    "/proc/self/cgroup": f"0::/{JOB}/step_0/task_0\n",
    f"/sys/fs/cgroup/{JOB}/memory.max": str(300 * MIB),
    f"/sys/fs/cgroup/{JOB}/memory.stat": f"anon {100 * MIB}\nfile {150 * MIB}\n",
    f"/sys/fs/cgroup/{JOB}/step_0/task_0/memory.max": "max",
    f"/sys/fs/cgroup/{JOB}/step_0/task_0/memory.stat": "anon 1\n",
}
VERSION_1 = {
    "/proc/self/cgroup": f"5:cpu,cpuacct:/\n4:memory:/{JOB}/step_0\n",
    f"/sys/fs/cgroup/memory/{JOB}/memory.limit_in_bytes": str(900 * MIB),
    f"/sys/fs/cgroup/memory/{JOB}/memory.stat": f"total_rss {100 * MIB}\n",
    f"/sys/fs/cgroup/memory/{JOB}/step_0/memory.limit_in_bytes": str(250 * MIB),
    f"/sys/fs/cgroup/memory/{JOB}/step_0/memory.stat": f"total_rss {50 * MIB}\n",
}
CONTAINER = {
    "/proc/self/cgroup": "0::/docker/unseen\n",
    "/sys/fs/cgroup/memory.max": str(200 * MIB),
    "/sys/fs/cgroup/memory.stat": "anon 0\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1, CONTAINER], ids=["version 2", "version 1", "container"])
def test_the_tightest_of_the_processs_own_cgroups_counts(files, monkeypatch):
    def read_text(path):
        if str(path) not in files:
            raise FileNotFoundError(path)
        return files[str(path)]

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "read_text", read_text)
        machine = this_machine(torch.device("cpu"), None)
    assert machine.memory - machine.process_bytes == round(0.85 * 200 * MIB)
