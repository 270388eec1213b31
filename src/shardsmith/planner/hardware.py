"""Hardware profiles: what the planner knows about a device and its links."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, StrictBool, ValidationError

from shardsmith.config.native import read_file
from shardsmith.config.values import Count, Fp8Recipe, NonNegative, Positive, Precision, Rate, Section, nearest
from shardsmith.errors import InputError
from shardsmith.files import check_format_version
from shardsmith.planner.traits import Traits

FORMAT_VERSION = 1
CLUSTER = "cluster"  # in `Hardware.learned`, beside the trainers' names
_BUILT_IN = Path(__file__).with_name("profiles")
_BASIS = {
    "checked": "with rates fitted to published runs",
    "learned": "as learned from your runs",
    "datasheet": "from its datasheet, and not checked against runs",
    "calibrated": "as calibrated",
    "rough": "a rough profile; `shardsmith calibrate` measures the real one, and cluster.hardware names another",
}

# The bound catches percentages. A measured efficiency may pass 1, where the peak is an estimate.
Efficiency = Annotated[Positive, Field(le=5)]


class Hardware(Section):
    """The defaults of the efficiencies and latencies were fitted to published runs by `benchmarks/fit_planner.py`."""

    format_version: Count = FORMAT_VERSION
    """A file without one is taken as current."""
    name: str
    """Default: the file's."""
    device: Literal["cpu", "cuda", "xpu", "hpu"] = "cuda"
    """The kind, as in `cluster.device`."""
    reported_as: str | None = None
    """A regular expression for the name that the driver gives this device."""
    memory_gib: Positive
    """Of one device, as the driver reports it. On the CPU, of the machine."""
    runtime_gib: NonNegative = 2.0
    """Taken by the driver, the libraries' workspaces and the collectives' buffers."""
    fragmentation: NonNegative = 0.04
    """What the allocator wastes, as a share of the tensors."""
    tflops: dict[Precision | Literal["fp8"], Positive]
    """Peak of dense matmuls, by precision. Default for `fp8`: twice that of `bf16`."""
    fp8_recipes: tuple[Fp8Recipe, ...] = get_args(Fp8Recipe)
    """Those that the device has."""
    grouped_fp8_recipes: tuple[Fp8Recipe, ...] = ()
    """Those of them in which PyTorch multiplies all of a layer's experts in one launch."""
    cudnn_attention: bool = False
    """Whether PyTorch takes cuDNN's attention here, which needs no padding of latent attention's values."""
    async_tensor_parallel: bool = False
    """Whether a node's devices have PyTorch's async tensor parallelism."""
    memory_gb_per_second: Positive
    """Peak bandwidth of the device's memory."""
    devices_per_node: Count = 8
    """Devices in one machine. The fast links join them."""
    link_domain: Count | None = None
    """Devices that the fast links join, where they reach past a node, as in an NVL72 rack."""
    link_gb_per_second: Positive
    """Inside a node, per device and direction."""
    network_gbps: Positive = 400.0
    """Between nodes: gigabits per second, per node and direction."""
    host_memory_gib: Positive = 128.0
    """A device's share of its node's, for `layout.offload`."""
    host_link_gb_per_second: Positive = 25.0
    """What pinned copies between a device and its host reach, in each direction, when all devices copy."""
    host_memory_gb_per_second: Positive = 40.0
    """A device's share of what the host's cores read and write."""
    matmul_efficiency: Efficiency = 0.7
    """Share of the peak that a very large matmul sustains."""
    fp8_efficiency: Efficiency = 1.1
    """The same share in FP8, relative to that one."""
    idle_outputs: NonNegative = 5.37e5
    """Output elements that a matmul could have computed on the units that its last wave leaves idle."""
    operand_passes: NonNegative = 0.302
    """Passes over a matmul's operands that its arithmetic does not hide."""
    pointwise_efficiency: Positive = 1.0
    """Speed of norms and activations, relative to that of other passes over memory."""
    attention_efficiency: Efficiency = 0.45
    """Share of the peak that a fused attention kernel sustains on long sequences, with heads of 128."""
    cudnn_attention_speed: Efficiency = 1.0
    """Of cuDNN's kernel, which Shardsmith and Transformer Engine use, relative to that."""
    flex_attention_speed: Efficiency = 0.86
    """The same with a mask, over the blocks that it does not skip. The default is what PyTorch reports for an A100."""
    attention_ramp: NonNegative = 512.0
    """The sequence length at which a fused kernel sustains half of its rate."""
    softmax_channels: NonNegative = 32.0
    """What such a kernel does per score besides its matmuls, in channels of a head."""
    memory_efficiency: Efficiency = 0.9
    """Share of the memory's bandwidth that a simple pass over a tensor reaches."""
    link_efficiency: Efficiency = 0.553
    """Share of the links' bandwidth that collectives reach."""
    network_efficiency: Efficiency = 0.9
    """The same, between nodes."""
    link_latency_us: NonNegative = 5.44
    """Per hop of a collective, inside a node."""
    network_latency_us: NonNegative = 52.5
    """Per further node that a collective passes through."""
    widens_16_bit: bool = False
    """A CPU that multiplies 16-bit values as fp32."""
    layer_host_ms: NonNegative | None = None
    """Measured: the host's time per layer and micro batch in Shardsmith's trainer."""
    sharding_host_ms: NonNegative | None = None
    """Measured: the same, per gathering and reducing of one layer's weights."""
    collective_host_ms: NonNegative | None = None
    """Measured: the same, per collective inside a layer."""
    cores: Count | None = None
    """On the CPU: the cores that the ranks share."""
    variants: list[dict[str, Any]] = Field(default_factory=list)
    """Values of the keys above that hold for a `precision` and a number of `ranks` on one node."""
    learned: dict[str, dict[str, StrictBool | Rate]] = Field(default_factory=dict)
    """Written by `calibrate --from`: factors on the keys above, under `cluster`, and on each trainer's traits."""
    basis: Literal["datasheet", "checked", "calibrated", "learned", "rough"] = "datasheet"
    """`checked`: against published runs. `calibrated` and `learned`: by `shardsmith calibrate`."""
    sources: list[str] = Field(default_factory=list)
    """Where the figures come from."""

    @property
    def provenance(self) -> str:
        return f"{self.name}, {_BASIS[self.basis]}"

    def suited_to(self, precision: str, ranks: int) -> "Hardware":
        """With the values of the nearest variant, and what has been learned."""
        suited, factors = self._variant(precision, ranks), self.learned.get(CLUSTER)
        if not factors:
            return suited
        scaled = {key: factor * value for key, factor in factors.items() if (value := getattr(suited, key))}
        return suited.model_copy(update=scaled | {"learned": {}})

    def traits_of(self, trainer: str, usual: Traits) -> Traits:
        if not (factors := self.learned.get(trainer)):
            return usual
        return replace(usual.scaled(factors), checked_by="your own")

    def _variant(self, precision: str, ranks: int) -> "Hardware":
        """A CPU's rates are scaled to this many ranks' share of it."""
        if not self.variants:
            return self

        def distance(variant: dict[str, Any]) -> tuple[bool, bool, float]:
            ratio = variant["ranks"] / ranks
            is_other_width = (variant["precision"] == "fp32") != (precision == "fp32")
            return is_other_width, variant["precision"] != precision, max(ratio, 1 / ratio)

        values = dict(min(self.variants, key=distance))
        measured_ranks, _ = values.pop("ranks"), values.pop("precision")
        suited = Hardware.model_validate(self.model_dump() | values | {"variants": []})
        if self.cores is None:
            return suited

        def cores_each(count: int) -> float:
            return (self.cores or 1) // count or (self.cores or 1) / count

        share = cores_each(ranks) / cores_each(measured_ranks)
        waits = min(1, cores_each(measured_ranks)) / min(1, cores_each(ranks))  # host code uses one core at most
        scaled: dict[str, Any] = {"tflops": {key: rate * share for key, rate in suited.tflops.items()}}
        scaled["memory_gb_per_second"] = suited.memory_gb_per_second * share
        scaled["link_gb_per_second"] = suited.link_gb_per_second / waits
        for key in ("link_latency_us", "layer_host_ms", "sharding_host_ms", "collective_host_ms"):
            scaled[key] = getattr(suited, key) and getattr(suited, key) * waits
        return suited.model_copy(update=scaled)

    def own_attention_speed(self, precision: Precision) -> float:
        """Of plain causal attention, in a trainer that has cuDNN's kernel. That has only 16-bit forms."""
        return 1.0 if precision == "fp32" else self.cudnn_attention_speed

    def peak_flops(self, precision: Precision) -> float:
        if precision not in self.tflops:
            has = " or ".join(self.tflops)
            raise InputError(f"The profile {self.name} has no rate for {precision}. Set train.precision to {has}.")
        return self.tflops[precision] * 1e12

    def fp8_flops(self, recipe: str) -> float:
        """The CPU rounds, and then multiplies as ever."""
        if recipe not in self.fp8_recipes:
            remedy = f"Choose {' or '.join(self.fp8_recipes)}" if self.fp8_recipes else "Remove it"
            raise InputError(f"train.fp8 = {recipe!r}: the {self.name} has no such matmul. {remedy}.")
        return self.tflops.get("fp8", 0) * 1e12 or self.peak_flops("bf16") * (1 if self.device == "cpu" else 2)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml") if path.stem != "cpu")


@cache
def built_in(name: str) -> Hardware:
    return read_profile(_BUILT_IN / f"{name}.yaml")


def recognise(device_name: str) -> Hardware | None:
    """The built-in profile of the device that a driver calls by this name."""
    profiles = map(built_in, built_in_names())
    return next((one for one in profiles if one.reported_as and re.search(one.reported_as, device_name)), None)


def load_hardware(name_or_path: str) -> Hardware:
    names = built_in_names()
    if (name := name_or_path.lower().replace("_", "-")) in names:
        return built_in(name)
    if (path := Path(name_or_path).expanduser()).is_file():
        return read_profile(path)
    if len(alike := [known for known in names if known.startswith(f"{name}-")]) == 1:
        return built_in(alike[0])
    meant = " or ".join(alike) or nearest(name, names)
    raise InputError(
        f"{name_or_path!r} is neither a file nor a hardware profile. Did you mean {meant}?\n"
        f"The built-in profiles are {', '.join(names)}."
    )


def read_profile(path: Path) -> Hardware:
    """A file may say `based_on: NAME`, and give only what differs from that built-in profile."""
    values = {"format_version": FORMAT_VERSION, "name": path.stem} | read_file(path)
    check_format_version(values, FORMAT_VERSION, path)
    if (base := values.pop("based_on", None)) is not None:
        if base not in built_in_names():
            raise InputError(f"{path}: based_on = {base!r} should be one of {', '.join(built_in_names())}.")
        inherited = built_in(base).model_dump(exclude={"basis", "reported_as"})
        if isinstance(values.get("tflops"), dict):
            values["tflops"] = inherited["tflops"] | values["tflops"]
        values = inherited | values
    try:
        hardware = Hardware.model_validate(values)
        for owner, factors in hardware.learned.items():
            holder = hardware if owner == CLUSTER else Traits()
            for key in [key for key in factors if type(getattr(holder, key, "")) not in (bool, int, float, type(None))]:
                raise InputError(f"{path}: learned.{owner}.{key} is nothing that can be learned. Remove it.")
        for variant in hardware.variants:
            if not isinstance(variant.get("ranks"), int) or variant["ranks"] < 1 or "precision" not in variant:
                raise InputError(f"{path}: each of its variants needs `ranks` and `precision`.")
            hardware.suited_to(variant["precision"], variant["ranks"])
    except ValidationError as failure:
        error = failure.errors()[0]
        key = ".".join(map(str, error["loc"]))
        problems = {
            "missing": "is missing. Add it, or name a profile to start from with based_on",
            "extra_forbidden": f"is not a key of a profile. Did you mean {nearest(key, Hardware.model_fields)}?",
        }
        problem = problems.get(error["type"], f"= {error['input']!r} {error['msg'].removeprefix('Input ')}")
        raise InputError(f"{path}: {key} {problem}{'' if problem.endswith('?') else '.'}") from None
    return hardware
