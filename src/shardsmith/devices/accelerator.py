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
from shardsmith.devices.vendors import amd_kernels, nvidia_kernels, with_linear_attention
from shardsmith.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ACCELERATOR_KINDS = ("cuda", "xpu", "hpu")  # ROCm calls itself cuda
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_MAX_HOST_THREADS = 8  # beside an accelerator they only copy batches and checkpoints


class PeakMemory(NamedTuple):
    """The most memory that this process has used on its device so far."""

    peak_bytes: int  # of allocated tensors
    reserved_bytes: int  # the most that was taken from the device or the system


def _set_threads(default: int) -> None:
    """Set PyTorch's number of threads on the host to what the user's variable says, or else to `default`.

    The variable may have been set after PyTorch read it, as those of `backend.env` are.
    """
    variable = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS", "")
    outermost, _, _ = variable.partition(",")  # OpenMP takes a number for each level of nesting
    num_threads = int(outermost) if outermost.isdecimal() else default
    torch.set_num_threads(max(1, num_threads))


class Accelerator:
    """The device that this process has claimed. Building one sets the process up for it, and records its kernels."""

    _cores = 1  # this rank's share of the host's cores

    def __init__(self, kind: str, local_rank: int, local_ranks: int) -> None:
        self.kind = kind
        self._module: Any = torch.get_device_module(kind)
        if kind == "cuda" and not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
            os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # tensors of changing sizes fragment less
        self._cores = cpu.num_cores() // local_ranks
        _set_threads(min(self._cores, _MAX_HOST_THREADS))
        index = self._device_index(local_rank)
        self.device = torch.device(kind, index)
        torch.accelerator.set_device_index(index)
        KERNELS[kind] = self._detect_kernels(local_ranks)

    def _device_index(self, local_rank: int) -> int:
        """Return this rank's index among the devices that it can see."""
        count = self._module.device_count()
        # A rank that sees one device was given it, as by `srun --gpus-per-task=1`. torchrun gives none.
        is_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        index = 0 if count == 1 and not is_under_torchrun else local_rank
        if index >= count:
            raise InputError(f"Local rank {local_rank} has no device: there are {count} ({self.kind}).")
        return index

    def _detect_kernels(self, local_ranks: int) -> Kernels:
        """Find out which kernels PyTorch has for this device."""
        if self.kind not in ("cuda", "xpu"):
            return Kernels()
        has_triton = find_spec("triton") is not None
        if self.kind == "xpu":
            return with_linear_attention(Kernels(flex_attention=has_triton))
        if torch.version.hip is not None:
            architecture = self._module.get_device_properties(self.device).gcnArchName
            return amd_kernels(architecture, has_triton)
        sees_all_ranks = self._module.device_count() >= local_ranks
        capability = self._module.get_device_capability(self.device)
        return nvidia_kernels(capability, has_triton, visible_ranks=local_ranks if sees_all_ranks else 1)

    def check_fp8(self, recipe: str | None) -> None:
        """Refuse an FP8 recipe for which this device has no matmul."""
        if not recipe:
            return
        available = KERNELS[self.device.type].fp8_recipes
        if recipe not in available:
            remedy = f"Choose {' or '.join(available)}" if available else "Remove it"
            raise InputError(f"train.fp8 = {recipe!r}: this PyTorch has no such matmul for the {self.name}. {remedy}.")

    @property
    def backend(self) -> str:
        """The name of torch.distributed's backend for this device."""
        return dist.get_default_backend_for_device(self.kind)

    @property
    def name(self) -> str:
        return self._module.get_device_name(self.device.index)

    @property
    def total_bytes(self) -> int:
        """The size of the device's memory."""
        _, total_bytes = self._module.mem_get_info(self.device.index)
        return total_bytes

    def use_all_cores(self) -> None:
        """Use a thread for every core of this rank's share of the host, for a run in which the host computes too."""
        _set_threads(self._cores)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor from the host to the device, without making the host wait for the device."""
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def synchronize(self) -> None:
        """Wait for all the work that is queued on the device."""
        torch.accelerator.synchronize()

    def watched(self) -> AbstractContextManager[None]:
        """Return a context in which the heartbeat can see whether work is queued on the device."""
        stream = torch.accelerator.current_stream(self.device.index)

        def is_idle() -> bool:
            # The heartbeat calls this from its own thread, which would otherwise touch device 0.
            torch.accelerator.set_device_index(self.device.index)
            return stream.query()

        return heartbeat.watching_device(is_idle)

    def limit_memory(self, limit_bytes: int) -> None:
        """Make allocations past `limit_bytes` fail, as they would on a smaller device."""
        if not hasattr(self._module, "set_per_process_memory_fraction"):
            raise InputError(
                f"cluster.memory_limit_gib cannot be enforced: PyTorch has no cap for {self.kind}. Remove it."
            )
        fraction = min(1.0, limit_bytes / self.total_bytes)
        self._module.set_per_process_memory_fraction(fraction, self.device.index)

    def counting_tensors(self) -> AbstractContextManager[object]:
        """Return a context in which tensors count towards `memory`, to wrap around the set-up and the first step.

        An accelerator's allocator always counts, so its context does nothing.
        """
        return nullcontext()

    def allocator_retries(self) -> int:
        """Count the times that the allocator has had to wait for the device and empty its cache, to find room."""
        return self._module.memory_stats().get("num_alloc_retries", 0)

    def memory(self) -> PeakMemory:
        """Return the peaks of this process's memory on the device so far."""
        return PeakMemory(
            peak_bytes=self._module.max_memory_allocated(), reserved_bytes=self._module.max_memory_reserved()
        )


class Cpu(Accelerator):
    """The CPU in the role of a device. Each of the machine's ranks takes an equal share of its cores."""

    def __init__(self, local_ranks: int) -> None:
        self.kind = "cpu"
        self.device = torch.device("cpu")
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
        """Cap the tensors that the meter counts, and have the system enforce a looser cap while it does not count."""
        self._meter.limit_bytes = limit_bytes
        cpu.limit_growth(limit_bytes)

    def counting_tensors(self) -> AbstractContextManager[object]:
        return self._meter

    def allocator_retries(self) -> int:
        return 0

    def memory(self) -> PeakMemory:
        return PeakMemory(peak_bytes=self._meter.peak_bytes, reserved_bytes=cpu.peak_resident_bytes())


def find_devices(wanted: str) -> tuple[str, int]:
    """Return the kind of device that `wanted` stands for here, and how many there are (cores, for the CPU).

    This may touch a device, after which the process cannot fork.

    `wanted` is "auto", "cpu", or a kind of accelerator such as "cuda". A kind that this host lacks has a count of 0.
    """
    if wanted == "cpu":
        return "cpu", cpu.num_cores()
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is not None and present.type in _ACCELERATOR_KINDS and wanted in ("auto", present.type):
        return present.type, torch.accelerator.device_count()
    if wanted == "auto":
        return "cpu", cpu.num_cores()
    return wanted, 0


def claim(kind: str, local_rank: int = 0, local_ranks: int = 1) -> Accelerator:
    """Make one device of this `kind` this process's own. `local_ranks` is the number of ranks on this machine."""
    if kind == "cpu":
        return Cpu(local_ranks)
    return Accelerator(kind, local_rank, local_ranks)
