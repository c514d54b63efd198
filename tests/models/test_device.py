import os

import joblib
import psutil
import pytest
import torch
from simulated_hosts import NVIDIA_PCI_FILES

from fidan import UserError
from fidan.models.device import explain_unusable_gpu, limit_openmp_spinning, limit_thread_count, select_device
from fidan.trainers.distributed import DistributedContext
from fidan.trainers.hardware import get_total_memory_bytes

CPU = torch.device("cpu")
OLD_DRIVER_ERROR = "The NVIDIA driver on your system is too old (found version 11040)."
NO_KERNEL_ERROR = "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.parametrize("name", ["gpu", "", "cuda:", "cuda:-1", "cuda:0,1", "cpu:0", "meta", "cuda:٣", 0])
def test_select_device_rejects_malformed_name(name):
    with pytest.raises(UserError, match="must be auto, cpu, cuda, cuda:N or mps"):
        select_device(name)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, "500"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_openmp_spinning_is_limited_unless_the_user_configured_it(monkeypatch, environment, expected):
    monkeypatch.setattr("os.environ", dict(environment))
    limit_openmp_spinning()
    assert os.environ.get("GOMP_SPINCOUNT") == expected


def test_select_device_sets_current_device_on_every_call(host):
    host.add_cuda(device_count=2)
    for name, expected, current_index in [
        ("cuda:1", "cuda:1", 1),
        ("cpu", "cpu", 1),
        ("auto", "cuda:0", 0),
        (torch.device("cuda:1"), "cuda:1", 1),
        ("cuda", "cuda:0", 0),
    ]:
        assert DistributedContext.from_environment(name) == DistributedContext(torch.device(expected))
        assert host.current_cuda_index == current_index
    assert explain_unusable_gpu() is None
    with pytest.raises(UserError, match="cuda:2 is unavailable: PyTorch finds only cuda:0, cuda:1"):
        select_device("cuda:2")


@pytest.mark.parametrize("name", ["cuda", "mps"])
def test_host_without_gpu_uses_cpu_without_warning(host, name):
    # An NVIDIA PCI bridge is not a GPU.
    host.write_files({path: text.replace("0x0302", "0x0604") for path, text in NVIDIA_PCI_FILES.items()})
    assert select_device() == CPU
    assert explain_unusable_gpu() is None
    with pytest.raises(UserError, match=f"was built without {name.upper()}"):
        select_device(name)


@pytest.mark.parametrize(("device_count", "error"), [(0, OLD_DRIVER_ERROR), (1, NO_KERNEL_ERROR)])
def test_unusable_nvidia_gpu_is_reported_with_cause(host, device_count, error):
    host.add_cuda(device_count, f"{error}\nDebugging hints.")
    assert select_device() == CPU
    assert explain_unusable_gpu() == f"An NVIDIA GPU is present but unusable: {error.rstrip('.')}."
    with pytest.raises(UserError, match=error[:30]):
        select_device("cuda")


def test_gpu_hidden_by_cuda_visible_devices_is_reported(host, monkeypatch):
    host.add_cuda(0, "No CUDA GPUs are available")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES=''" in explain_unusable_gpu()


def test_unusable_apple_gpu_is_reported(host):
    host.add_mps(available=False)
    assert select_device() == CPU
    assert "Apple GPU is present but unusable" in explain_unusable_gpu()


def test_distributed_process_uses_gpu_of_local_rank(host):
    host.add_cuda(device_count=2)
    host.set_launcher(local_rank=1, local_world_size=2, world_size=2)
    assert select_device(distributed=True) == torch.device("cuda:1")
    with pytest.raises(UserError, match="2 processes on one GPU"):
        select_device("cuda:0", distributed=True)
    host.set_launcher(local_rank=0, local_world_size=1, world_size=2)
    assert select_device("cuda:1", distributed=True) == torch.device("cuda:1")


def test_distributed_process_on_macos_uses_cpu(host):
    host.add_mps()
    host.set_launcher(local_rank=0, local_world_size=2, world_size=2)
    assert select_device(distributed=True) == CPU
    with pytest.raises(UserError, match="mps supports one process"):
        select_device("mps", distributed=True)


@pytest.mark.parametrize(
    ("cgroup_membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "5000"}, 5000),
        ("0::/", {"memory.max": "max", "memory.high": "4000"}, 4000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "3000", "other/memory.max": "1"}, 3000),
        ("0::/a", {"a/memory.max": "max"}, None),
        ("4:memory:/job\n1:cpu,cpuacct:/\n0::/", {"memory/job/memory.limit_in_bytes": "2000"}, 2000),
        ("4:memory:/docker/id", {"memory/memory.limit_in_bytes": "1000"}, 1000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("", {}, None),
    ],
)
def test_host_memory_is_minimum_cgroup_limit(host, cgroup_membership, files, expected):
    host.write_files({"proc/self/cgroup": f"{cgroup_membership}\n"})
    host.write_files({f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()})
    assert get_total_memory_bytes(CPU) == (expected or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("cpu_quota", "environment", "expected"),
    [
        (4, {}, 4),
        (64, {}, 32),
        (4, {"LOCAL_WORLD_SIZE": "2"}, 2),
        (1, {"LOCAL_WORLD_SIZE": "2"}, 1),
        (4, {"OMP_NUM_THREADS": "32"}, 32),
        (4, {"MKL_NUM_THREADS": "32"}, 32),
    ],
)
def test_thread_count_follows_cpu_quota_unless_set(monkeypatch, cpu_quota, environment, expected):
    thread_counts = [32]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr(joblib, "cpu_count", lambda: cpu_quota)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    limit_thread_count.cache_clear()
    select_device("cpu")
    assert torch.get_num_threads() == expected
    torch.set_num_threads(48)
    select_device("cpu")
    assert torch.get_num_threads() == 48
