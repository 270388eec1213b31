"""A complete layout: every key has a value."""

from typing import Any, NamedTuple

from shardsmith.config.settings import AnyConfig


class Layout(NamedTuple):
    """The fields mean what they do in `LayoutSettings`."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    micro_batch: int = 1
    zero: int = 0
    shard_size: int | None = None
    sequence_parallel: bool = False
    schedule: str = "1f1b"
    virtual_stages: int = 1
    recompute: str = "none"
    recompute_method: str = "uniform"
    recompute_layers: int = 1
    options: tuple[tuple[str, Any], ...] = ()  # of another trainer: `backend.options`, sorted

    @classmethod
    def of(cls, config: AnyConfig) -> "Layout":
        """The keys that the config sets, and the plainest value for each of the others."""
        options = tuple(sorted(config.backend.options.items()))
        return cls(**config.layout.model_dump(exclude_none=True), options=options)

    def settings(self) -> dict[str, Any]:
        """The config's `layout` section."""
        return dict(zip(KEYS, self, strict=False))

    @property
    def set_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options if value is not None}

    @property
    def num_devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def num_stages(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def num_shards(self) -> int:
        """Ranks that ZeRO spreads one parameter over."""
        return (self.shard_size or self.dp * self.cp) if self.zero else 1

    def num_micro_batches(self, global_batch: int) -> int:
        return global_batch // (self.dp * self.micro_batch)

    def accumulates_before_reducing(self, num_micro_batches: int) -> bool:
        """Whether a rank adds up its own gradients, in fp32, before they are summed over ranks."""
        return self.zero < 2 and (num_micro_batches > 1 or self.pp > 1)

    def stream_tokens(self, seq_len: int) -> int:
        """Rows of the residual stream that a rank holds for one micro batch."""
        return self.micro_batch * seq_len // self.cp // (self.tp if self.sequence_parallel else 1)

    def notable(self) -> dict[str, Any]:
        """The keys that tell this layout from the plainest one."""
        always = ("dp", "micro_batch", "zero")
        return {key: v for key, v in self.settings().items() if key in always or v != self._field_defaults[key]}

    def __str__(self) -> str:
        options = {name.removeprefix("zero_optimization."): value for name, value in self.set_options.items()}
        return " ".join(f"{key}={str(value).lower()}" for key, value in (self.notable() | options).items())


KEYS = Layout._fields[:-1]
OPTION_PREFIX = "option."  # of an option's column in a table
