"""How many layers' inputs are offloaded, and how much of the host's memory they may take."""

from types import SimpleNamespace

import pytest

from hf_cp_trainer.memory.allocator import GIB
from hf_cp_trainer.memory.demand import Demand
from hf_cp_trainer.memory.host import HostMemory

LONG = Demand(working_bytes=36 * GIB, input_bytes=4 * GIB, num_layers=32)
SHORT = Demand(working_bytes=9 * GIB, input_bytes=GIB, num_layers=32)  # its inputs are prefetched


@pytest.mark.parametrize(
    ("demand", "device_gib", "host_gib", "layers"),
    [
        (LONG, 164, 1000, 0),
        (LONG, 163, 1000, 1),
        (LONG, 64, 1000, 25),
        (LONG, 64, 99, 24),
        (LONG, 64, 0, 0),
        (LONG, 1, 1000, 31),
        (SHORT, 1, 1000, 30),
        (Demand(0, GIB, 32, first_movable=1), 1, 1000, 29),
        (Demand(0, GIB, 1), 0, 1000, 0),
    ],
)
def test_the_fewest_that_fit_are_offloaded_within_the_host(demand, device_gib, host_gib, layers):
    assert demand.layers_to_offload(device_gib * GIB, host_gib * GIB) == layers


def test_chunks_shrink_only_once_offloading_is_not_enough():
    demand = Demand(36 * GIB, 4 * GIB, 32, chunk_saving=3 * GIB)
    assert not demand.needs_small_chunks(64 * GIB, 100 * GIB)
    assert demand.needs_small_chunks(63 * GIB, 100 * GIB)
    assert demand.least_device_bytes(100 * GIB) == 61 * GIB
    assert not LONG.needs_small_chunks(GIB, 100 * GIB)


def test_an_input_just_over_a_power_of_two_pins_hardly_more():
    assert Demand(0, 4 * GIB + 1, 32).host_bytes(25) < 102 * GIB


@pytest.mark.parametrize(
    ("error", "ratio", "working"),
    [(-20, 1, (80, 80)), (20, 2, (110, 150)), (-20, 2, (50, 90)), (20, 0.5, (100, 130)), (-20, 0.5, (70, 100))],
)
def test_a_measured_error_may_be_a_constant_or_a_factor(error, ratio, working):
    assert [x.working_bytes for x in Demand(100, 1, 4).bounds(error, ratio)] == pytest.approx(working)


@pytest.mark.parametrize(
    ("files", "total", "available"),
    [
        ({}, 1000, 900),
        (
            {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/memory.current": "9"},
            1000,
            900,
        ),
        (
            {
                "proc/self/cgroup": "0::/slurm/job/step\n",
                "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
                "sys/fs/cgroup/slurm/job/memory.max": "128\n",
                "sys/fs/cgroup/slurm/job/memory.current": "100\n",
                "sys/fs/cgroup/slurm/job/memory.stat": "anon 10\nfile 90\nactive_file 30\ninactive_file 40\nshmem 20\n",
            },
            128,
            98,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "64\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "4\n",
            },
            64,
            60,
        ),
    ],
    ids=["no cgroups", "no limit", "a parent's limit", "version 1 in a container"],
)
def test_the_hosts_memory_is_within_its_cgroups(tmp_path, monkeypatch, files, total, available):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000, available=900))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert HostMemory.read(tmp_path) == (total, available)
