"""Device selection, and the limits that the host puts on this process."""

import os
import platform
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

# `check_device` imports none of these for the default device, so errors in the data are reported first.
lazy import joblib
lazy import psutil
lazy import torch
lazy from accelerate.utils import get_cpu_distributed_information, parse_flag_from_env

from fidan.common.errors import UserError

FILESYSTEM_ROOT = Path("/")
# The iterations for which a thread of GNU OpenMP polls before it sleeps.
OPENMP_SPIN_COUNT = 500
NVIDIA_PCI_VENDOR = "0x10de"
DISPLAY_PCI_CLASS = "0x03"
# Keyed by the controller's name in /proc/self/cgroup, which is empty for cgroup v2.
MEMORY_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def _read_system_file(path: Path) -> str:
    """Return the stripped contents of `path`, or an empty string if it is unreadable."""
    with suppress(OSError):
        return path.read_text("utf-8", "replace").strip()
    return ""


def get_host_memory_limit() -> int:
    """Return the minimum, in bytes, of physical memory and the limits of this cgroup and its ancestors."""
    limits = [psutil.virtual_memory().total]
    for line in _read_system_file(FILESYSTEM_ROOT / "proc/self/cgroup").splitlines():
        _, controller, cgroup_path = line.split(":", 2)
        cgroup = Path(cgroup_path.lstrip("/"))
        # A container may list the host's path and mount its own cgroup at the root, the last ancestor.
        for directory in (cgroup, *cgroup.parents):
            for name in MEMORY_LIMIT_FILES.get(controller, ()):
                value = _read_system_file(FILESYSTEM_ROOT / "sys/fs/cgroup" / controller / directory / name)
                if value.isdigit():
                    limits.append(int(value))
    return min(limits)


@cache
def limit_thread_count() -> None:
    """Limit PyTorch's thread count to the CPU quota, which PyTorch ignores.

    This runs once, so a later `torch.set_num_threads` stays in effect.
    """
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        cpu_count = max(joblib.cpu_count() // get_cpu_distributed_information().local_world_size, 1)
        if cpu_count < torch.get_num_threads():
            torch.set_num_threads(cpu_count)


def limit_openmp_spinning() -> None:
    """Make PyTorch's idle threads sleep soon. This has no effect once PyTorch is imported.

    By default they spin for milliseconds. Beside a busy process, one then occupies the core that the thread
    it waits for needs.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))


def _has_nvidia_gpu() -> bool:
    # Windows and WSL list no GPU in sysfs, but their driver installs nvidia-smi.
    if platform.system() == "Windows" or (FILESYSTEM_ROOT / "dev/dxg").exists():
        return bool(shutil.which("nvidia-smi"))
    return any(FILESYSTEM_ROOT.glob("dev/nvidia[0-9]*")) or any(
        _read_system_file(directory / "vendor") == NVIDIA_PCI_VENDOR
        and _read_system_file(directory / "class").startswith(DISPLAY_PCI_CLASS)
        for directory in FILESYSTEM_ROOT.glob("sys/bus/pci/devices/*")
    )


def _find_cuda_error(index: int) -> str | None:
    """Return the reason why `cuda:{index}` is unusable, or None if it is usable."""
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build from pytorch.org."
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible_devices!r} hides every GPU."
    device_count = torch.cuda.device_count()
    if 0 < device_count <= index:
        device_names = ", ".join(f"cuda:{device_index}" for device_index in range(device_count))
        return f"PyTorch finds only {device_names}."
    try:
        # `torch.cuda.is_available` gives no cause, and is true of a GPU that this build has no kernels for.
        torch.ones(1, device=f"cuda:{index}").item()
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        return first_line.rstrip(".") + "."
    return None


def _find_mps_error() -> str | None:
    """Return the reason why MPS is unusable, or None if it is usable."""
    if not torch.backends.mps.is_built():
        return f"PyTorch {torch.__version__} was built without MPS, which needs a Mac and an arm64 Python."
    if not torch.backends.mps.is_available():
        return "This version of macOS, or this virtual machine, has no MPS support that PyTorch can use."
    return None


def explain_unusable_gpu() -> str | None:
    """Return the reason why the device `auto` resolves to the CPU on a host that has a GPU, or None."""
    cause = _find_cuda_error(0) if _has_nvidia_gpu() else None
    if cause:
        return f"An NVIDIA GPU is present but unusable: {cause}"
    is_apple_silicon = platform.system() == "Darwin" and platform.machine() == "arm64"
    cause = _find_mps_error() if is_apple_silicon else None
    if cause:
        return f"An Apple GPU is present but unusable: {cause}"
    return None


def _get_accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def _get_default_device_type(multiprocess: bool) -> str:
    accelerator = _get_accelerator()
    if not accelerator or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return "cpu"
    if multiprocess:
        # MPS has no collective operations. No rank falls back from CUDA, since all need the same backend.
        return "cpu" if accelerator.type == "mps" else accelerator.type
    return "cpu" if accelerator.type == "cuda" and _find_cuda_error(0) else accelerator.type


def select_device(name: str = "auto", distributed: bool = False) -> torch.device:
    """Return the device `name` and set it as the current device. The result is independent of prior calls.

    With `distributed`, the processes of a launcher train together, each on the GPU of its local rank.
    """
    match = re.fullmatch(r"auto|cpu|mps|cuda(?::([0-9]{1,4}))?", str(name))
    if not match:
        raise UserError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    limit_thread_count()
    launcher_info = get_cpu_distributed_information()
    multiprocess = distributed and launcher_info.world_size > 1
    device_type = _get_default_device_type(multiprocess) if name == "auto" else match[0].partition(":")[0]
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type == "mps":
        if multiprocess:
            raise UserError("--device mps supports one process. Use --device cpu, or no launcher.")
        if cause := _find_mps_error():
            raise UserError(f"--device mps is unavailable: {cause}")
        os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
        return torch.device("mps")

    device_module = torch.get_device_module(device_type)
    # A scheduler may make a single GPU visible to each process.
    default_index = launcher_info.local_rank % max(device_module.device_count(), 1) if multiprocess else 0
    index = int(match[1] or default_index)
    if multiprocess and launcher_info.local_world_size > 1 and index != default_index:
        raise UserError(
            f"--device {name} would put {launcher_info.local_world_size} processes on one GPU. "
            "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    cause = _find_cuda_error(index) if device_type == "cuda" else None
    if cause:
        raise UserError(f"--device {name} is unavailable: {cause}")
    device_module.set_device(index)
    return torch.device(device_type, index)


def check_device(name: str, distributed: bool = False) -> None:
    """Raise the `UserError` that `select_device` would raise for `name`, before any slow operation."""
    if name not in ("auto", "cpu"):
        select_device(name, distributed)


def supports_8bit_adamw(device: torch.device) -> bool:
    """Return whether bitsandbytes has an 8-bit AdamW kernel for `device`. It has none for MPS."""
    return device.type != "mps"


def pin_for_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` in pinned memory if `device` is CUDA, which can then copy it asynchronously."""
    return tensor.contiguous().pin_memory() if device.type == "cuda" else tensor
