"""The default budget, on trees that copy the kernel's files."""

import pytest

from streampca.engine.resources import cgroup_limits

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
UNLIMITED = 9223372036854771712
TREES = {
    "slurm v2": {
        "proc/self/cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
        f"{V2}/system.slice/memory.max": 9000,
        f"{V2}/system.slice/slurmstepd.scope/job_7/memory.max": 4000,
        f"{V2}/system.slice/slurmstepd.scope/job_7/step_0/user/memory.max": 5000,
        f"{V2}/system.slice/slurmstepd.scope/job_7/step_0/user/task_0/memory.max": "max",
        f"{V2}/system.slice/slurmstepd.scope/job_8/memory.max": 10,
    },
    "slurm v1": {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/uid_1/job_7/step_0\n0::/",
        f"{V1}/memory.limit_in_bytes": UNLIMITED,
        f"{V1}/other/memory.limit_in_bytes": 10,
        f"{V1}/slurm/uid_1/job_7/memory.limit_in_bytes": 4000,
        f"{V1}/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
    },
    "a container with a namespace": {"proc/self/cgroup": "0::/", f"{V2}/memory.max": 4000},
    "a job in a container without one": {
        "proc/self/cgroup": "4:memory:/docker/abc/job",
        "proc/self/mountinfo": f"40 36 0:36 /docker/abc /{V1} ro master:9 - cgroup cgroup rw,memory",
        f"{V1}/memory.limit_in_bytes": 9000,
        f"{V1}/job/memory.limit_in_bytes": 4000,
    },
    "another mount point": {
        "proc/self/cgroup": "0::/a:b/c",
        "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:4 / /cg rw - cgroup2 none rw",
        "cg/a:b/memory.max": 4000,
    },
    "a throttle": {"proc/self/cgroup": "0::/a", f"{V2}/a/memory.max": 9000, f"{V2}/a/memory.high": 4000},
    "no proc": {f"{V1}/memory.limit_in_bytes": 4000},
}


@pytest.mark.parametrize("name", TREES)
def test_the_smallest_limit_on_the_way_to_the_root(tmp_path, name):
    for path, text in TREES[name].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert min(cgroup_limits(tmp_path)) == 4000


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert not list(cgroup_limits(tmp_path))
