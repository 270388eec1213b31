"""One interface to CUDA, ROCm, XPU, HPU and the CPU. Importing this touches no device."""

import os
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardsmith import heartbeat
from shardsmith.devices import cpu
from shardsmith.devices.kernels import KERNELS, Kernels
from shardsmith.devices.tensor_meter import TensorMeter
from shardsmith.devices.vendors import amd_kernels, nvidia_kernels
from shardsmith.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_MAX_HOST_THREADS = 8  # beside an accelerator they only copy batches and checkpoints


class Memory(NamedTuple):
    peak_bytes: int  # of allocated tensors
    reserved_bytes: int  # the most that was taken from the device or the system


def _set_threads(share: int) -> None:
    """Of the host's cores. The user's variable may have been set after PyTorch read it, as `backend.env` is."""
    wanted = (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS", "")).partition(",")[0]
    torch.set_num_threads(max(1, int(wanted) if wanted.isdecimal() else share))


class Accelerator:
    _cores = 1  # this rank's share of the host's

    def __init__(self, kind: str, local_rank: int, local_ranks: int) -> None:
        self.kind = kind
        self._module: Any = torch.get_device_module(kind)
        if kind == "cuda" and not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
            os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # tensors of changing sizes fragment less
        self._cores = cpu.num_cores() // local_ranks
        _set_threads(min(self._cores, _MAX_HOST_THREADS))
        count = self._module.device_count()
        # A rank that sees one device was given it, as by `srun --gpus-per-task=1`. torchrun gives none.
        index = 0 if count == 1 and "TORCHELASTIC_RUN_ID" not in os.environ else local_rank
        if index >= count:
            raise InputError(f"Local rank {local_rank} has no device: there are {count} ({kind}).")
        self.device = torch.device(kind, index)
        torch.accelerator.set_device_index(index)
        KERNELS[kind] = self._kernels(local_ranks)

    def _kernels(self, local_ranks: int) -> Kernels:
        if self.kind not in ("cuda", "xpu"):
            return Kernels()
        has_triton = find_spec("triton") is not None
        if self.kind == "xpu":
            return Kernels(flex_attention=has_triton)
        if torch.version.hip is not None:
            return amd_kernels(self._module.get_device_properties(self.device).gcnArchName, has_triton)
        sees_all = self._module.device_count() >= local_ranks
        capability = self._module.get_device_capability(self.device)
        return nvidia_kernels(capability, has_triton, visible_ranks=local_ranks if sees_all else 1)

    def check_fp8(self, recipe: str | None) -> None:
        if recipe and recipe not in (has := KERNELS[self.device.type].fp8_recipes):
            remedy = f"Choose {' or '.join(has)}" if has else "Remove it"
            raise InputError(f"train.fp8 = {recipe!r}: this PyTorch has no such matmul for the {self.name}. {remedy}.")

    @property
    def backend(self) -> str:
        return dist.get_default_backend_for_device(self.kind)

    @property
    def name(self) -> str:
        return self._module.get_device_name(self.device.index)

    @property
    def total_bytes(self) -> int:
        return self._module.mem_get_info(self.device.index)[1]

    def use_all_cores(self) -> None:
        """Of this rank's share, for a host that computes too."""
        _set_threads(self._cores)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Without making the host wait for the device."""
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def synchronize(self) -> None:
        torch.accelerator.synchronize()

    def watched(self) -> AbstractContextManager[None]:
        """Lets the heartbeat see whether work is queued on the device."""
        stream = torch.accelerator.current_stream(self.device.index)

        def is_idle() -> bool:
            torch.accelerator.set_device_index(self.device.index)  # for that thread, or it would touch device 0
            return stream.query()

        return heartbeat.watching_device(is_idle)

    def limit_memory(self, limit_bytes: int) -> None:
        if not hasattr(self._module, "set_per_process_memory_fraction"):
            raise InputError(
                f"cluster.memory_limit_gib cannot be enforced: PyTorch has no cap for {self.kind}. Remove it."
            )
        self._module.set_per_process_memory_fraction(min(1.0, limit_bytes / self.total_bytes), self.device.index)

    def counting_tensors(self) -> AbstractContextManager[object]:
        """Wraps the set-up and the first step. An accelerator's allocator always counts, so it needs nothing."""
        return nullcontext()

    def allocator_retries(self) -> int:
        """Count the times that the allocator has had to wait for the device and empty its cache, to find room."""
        return self._module.memory_stats().get("num_alloc_retries", 0)

    def memory(self) -> Memory:
        return Memory(self._module.max_memory_allocated(), self._module.max_memory_reserved())


class Cpu(Accelerator):
    """Each of the machine's ranks takes an equal share of its cores."""

    def __init__(self, local_ranks: int) -> None:
        self.kind, self.device = "cpu", torch.device("cpu")
        self._meter = TensorMeter()
        cpu.keep_freed_memory()
        cpu.stop_threads_preempting()
        self._cores = cpu.num_cores() // local_ranks
        self.use_all_cores()

    @property
    def name(self) -> str:
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def synchronize(self) -> None:
        pass

    def watched(self) -> AbstractContextManager[None]:
        return nullcontext()

    def limit_memory(self, limit_bytes: int) -> None:
        self._meter.limit_bytes = limit_bytes
        cpu.limit_growth(limit_bytes)

    def counting_tensors(self) -> AbstractContextManager[object]:
        return self._meter

    def allocator_retries(self) -> int:
        return 0

    def memory(self) -> Memory:
        return Memory(self._meter.peak_bytes, cpu.peak_resident_bytes())


def find_devices(wanted: str) -> tuple[str, int]:
    """The kind of device that `wanted` stands for here, and how many there are (cores, for the CPU).

    This may touch a device, after which the process cannot fork.
    """
    found = None if wanted == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    if found is not None and found.type in ("cuda", "xpu", "hpu") and wanted in ("auto", found.type):
        return found.type, torch.accelerator.device_count()
    return ("cpu", cpu.num_cores()) if wanted in ("auto", "cpu") else (wanted, 0)


def claim(kind: str, local_rank: int = 0, local_ranks: int = 1) -> Accelerator:
    """Makes one device this process's own."""
    return Cpu(local_ranks) if kind == "cpu" else Accelerator(kind, local_rank, local_ranks)
