"""Makes the CPU look like the accelerator that every release of torchtitan expects."""


def as_an_accelerator():
    from collections import defaultdict
    from types import SimpleNamespace

    import torch
    import torch._utils
    from torch.distributed.fsdp import FSDPModule

    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.current_device = lambda: 0
    torch.cpu.get_device_name = lambda device: "cpu"
    torch.cpu.get_device_properties = lambda device: SimpleNamespace(total_memory=2**33)
    torch.cpu.memory_stats = lambda device: defaultdict(int)
    torch.cpu.empty_cache = torch.cpu.reset_peak_memory_stats = lambda: None
    histc = torch.histc  # which counts tokens by expert, and on the CPU takes only floats
    torch.histc = lambda numbers, **bins: histc(numbers.float(), **bins).to(numbers.dtype)
    set_factor = FSDPModule.set_gradient_divide_factor

    def with_plain_sums(module, factor):
        """Gloo cannot scale while it sums."""
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = with_plain_sums
