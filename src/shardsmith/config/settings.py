"""The settings, with their types, defaults and meanings. Those of tuning are in `tuning.py`."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PrivateAttr, field_validator, model_validator

from shardsmith.config.families import FAMILIES
from shardsmith.config.imported import Imported
from shardsmith.config.tuning import BackendSettings, TuneSettings
from shardsmith.config.values import (
    Count,
    Folder,
    Listed,
    Natural,
    NonNegative,
    Positive,
    Precision,
    Recompute,
    RecomputeMethod,
    Schedule,
    Section,
    SettingError,
    Share,
    ZeroStage,
    nearest,
)
from shardsmith.errors import InputError


class ModelSettings(Section):
    family: str = "llama"
    """A preset of the options below: gpt2, neox, llama, qwen2, qwen3, mixtral or qwen3_moe."""
    layers: Count
    """Transformer blocks."""
    hidden: Count
    """Width of the residual stream."""
    heads: Count
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads. Default: `heads`."""
    head_dim: Count | None = None
    """Default: `hidden / heads`."""
    ffn_hidden: Count | None = None
    """Real width of one branch, or of one expert. Default: 4 x `hidden`; with swiglu, 8/3 x, rounded up to 64."""
    vocab: Count | None = None
    """Default: the tokenizer's."""
    tied_embeddings: bool = False
    """The output layer shares the embedding's weights."""
    dropout: Share = 0.0
    """On the embeddings and on each branch's output."""
    attention_dropout: Share | None = None
    """On the attention probabilities. Default: `dropout`."""
    experts: Natural = 0
    """Experts per layer; 0 is a dense model."""
    top_k: Natural = 0
    """Experts per token."""
    normalize_top_k: bool = True
    """Rescale the chosen experts' weights to sum to 1."""
    balance_loss: NonNegative = 0.01
    """Weight of the loss that evens out the experts' load."""
    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm, or LayerNorm with a bias."""
    norm_eps: Positive = 1e-5
    """Added to the norm's variance."""
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = "swiglu"
    """Of the MLP; swiglu has a gate."""
    positions: Literal["rotary", "learned"] = "rotary"
    """How the model knows a token's position."""
    max_positions: Count | None = None
    """Rows of the learned position table. Default: `data.seq_len`."""
    rotary_base: Positive = 10000.0
    """Base of the rotary frequencies."""
    rotary_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """Share of each head that is rotated."""
    parallel_residual: bool = False
    """Attention and the MLP both read the block's input."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections."""
    attention_out_bias: bool = False
    """A bias on attention's output projection."""
    mlp_bias: bool = False
    """Biases in the MLP."""
    qk_norm: bool = False
    """RMSNorm on each query and key head."""
    init_std: Positive = 0.02
    """Of the initial weights."""
    residual_init_std: Positive | None = None
    """Of the layers that write to the residual stream. Default: `init_std` / sqrt(2 x `layers`), as in GPT-2."""
    from_hf: str | None = None
    """Reserved: a Hugging Face model to take shape and weights from."""
    load_weights: bool = True
    """Reserved: goes with `from_hf`."""

    @model_validator(mode="before")
    @classmethod
    def _apply_family(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("family"), str):
            return FAMILIES.get(given["family"], {}) | given
        return given

    @field_validator("family")
    @classmethod
    def _known_family(cls, family: str) -> str:
        if family not in FAMILIES:
            raise ValueError(f"should be one of {', '.join(FAMILIES)}. Did you mean {nearest(family, FAMILIES)}?")
        return family

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.head_dim is None and self.hidden % self.heads:
            raise SettingError("heads", f"does not divide model.hidden = {self.hidden}. Change one, or set head_dim.")
        if self.heads % (self.kv_heads or self.heads):
            raise SettingError("kv_heads", f"does not divide model.heads = {self.heads}. Choose one of its divisors.")
        rotated = int((self.head_dim or self.hidden // self.heads) * self.rotary_fraction)
        if self.positions == "rotary" and (rotated == 0 or rotated % 2):
            raise SettingError(
                "rotary_fraction" if self.rotary_fraction < 1 else "head_dim" if self.head_dim else "heads",
                f"leaves {rotated} channels of each head to rotate, and rotary positions need a positive even number.",
            )
        if self.experts and not 1 <= self.top_k <= self.experts:
            raise SettingError("top_k", f"should be between 1 and model.experts = {self.experts}.")
        if self.top_k and not self.experts:
            raise SettingError("top_k", "needs model.experts. Set both, or both to 0.")
        if self.experts and self.mlp_bias:
            raise SettingError("mlp_bias", "cannot be honoured: experts have no biases. Set it to false.")
        return self


class DataSettings(Section):
    paths: Annotated[list[str], Listed] = []
    """Text files, JSON-lines files or .bin/.idx prefixes; folders and patterns too."""
    weights: Annotated[list[Positive] | None, Listed] = None
    """One relative weight per path. Default: each in proportion to its size."""
    synthetic: bool = False
    """Random tokens in place of `paths`, to plan and tune before the data exists."""
    tokenizer: str = "bytes"
    """`bytes`, or a Hugging Face name or folder. Indexed data needs none."""
    text_key: str = "text"
    """The field of a JSON line that holds its text."""
    cache_dir: Folder | None = None
    """Where tokenized text is kept. Default: `~/.cache/shardsmith/tokens`."""
    seq_len: Count
    """Tokens per sample."""
    split: Annotated[list[NonNegative], Listed, Field(min_length=1, max_length=3)] = [98.0, 2.0, 0.0]
    """Relative sizes of the training, validation and test parts of each source."""
    eod_id: Natural | None = None
    """The token that ends a document. Default: the tokenizer's."""
    mask_documents: bool = False
    """Attention and positions restart at each document."""
    mask_eod_loss: bool = False
    """No loss on predicting a document's first token."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.paths):
            raise SettingError("weights", f"should have one weight for each of the {len(self.paths)} data.paths.")
        if not self.split[0]:
            raise SettingError("split", "leaves nothing to train on. Its first number is the training share.")
        return self


class TrainSettings(Section):
    global_batch: Count
    """Sequences per step, over all devices."""
    rampup_batch: tuple[Count, Count, Count] | None = None
    """`[start, increment, samples]`: the batch grows to `global_batch` in equal stages over that many samples. The
    optimizer's steps then count samples, in units of `global_batch`."""
    steps: Count = 1000
    """Length of the run. Raising it continues a finished one."""
    precision: Precision = "bf16"
    """Of the computation. Weights, optimizer state and gradient sums stay fp32."""
    seed: Annotated[Natural, Field(lt=2**63)] = 1234
    """Decides the initial weights, the order of samples and dropout."""
    clip_grad: NonNegative = 1.0
    """Limit on the gradient's global norm; 0 is none."""
    compile: bool | None = None
    """`torch.compile` each block. Default: on accelerators only."""
    loss_scale: Positive = 65536.0
    """fp16 only: the scale to start from."""
    loss_scale_window: Count = 1000
    """fp16 only: steps without an overflow after which the scale doubles."""
    skip_steps: list[tuple[Count, Count]] = []
    """Reserved: ranges of steps whose update is skipped."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rampup_batch:
            start, increment, _ = self.rampup_batch
            if start > self.global_batch or (self.global_batch - start) % increment:
                raise SettingError("rampup_batch", f"does not reach train.global_batch = {self.global_batch} exactly.")
        return self


class OptimizerSettings(Section):
    name: Literal["adamw", "sophia"] = "adamw"
    """`sophia` is reserved."""
    lr: NonNegative = 3e-4
    """Peak learning rate."""
    min_lr: NonNegative = 0.0
    """Where the decay ends."""
    schedule: Literal["cosine", "constant", "linear", "wsd", "inverse_sqrt"] = "cosine"
    """What follows the warm-up. `wsd` stays at the peak, then falls."""
    warmup_steps: Natural = 0
    """Steps of rise to the peak."""
    warmup_style: Literal["linear", "log"] = "linear"
    """The shape of that rise. `log` is DeepSpeed's default."""
    warmup_lr: NonNegative = 0.0
    """Where it starts."""
    decay_steps: Count | None = None
    """The step at which the decay ends. Default: `train.steps`."""
    wsd_decay_fraction: Annotated[Positive, Field(le=1)] = 0.1
    """Share of `decay_steps` that `wsd` spends falling."""
    wsd_decay_style: Literal["linear", "cosine", "exponential"] = "linear"
    """The shape of that fall."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """Decay rates of the two moments."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled, on matrices only."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_lr > self.lr:
            raise SettingError("min_lr", f"is above optimizer.lr = {self.lr}. Lower it.")
        return self


class LayoutSettings(Section):
    dp: Count | None = None
    """Data parallel ranks. `dp x tp x pp x cp` is the number of devices."""
    tp: Count | None = None
    """Tensor parallel ranks."""
    pp: Count | None = None
    """Pipeline ranks."""
    cp: Count | None = None
    """Context parallel ranks."""
    ep: Count | None = None
    """Expert parallel ranks, carved out of `dp x cp`."""
    micro_batch: Count | None = None
    """Sequences per forward pass. Gradients accumulate up to the global batch."""
    zero: ZeroStage | None = None
    """Shard nothing (0), optimizer state (1), also gradients (2), also weights (3)."""
    shard_size: Count | None = None
    """ZeRO shards over this many ranks and replicates beyond. Default: all of `dp x cp`."""
    sequence_parallel: bool | None = None
    """Between the tensor parallel regions, split the tokens over those ranks."""
    schedule: Schedule | None = None
    """The pipeline's order of work."""
    virtual_stages: Count | None = None
    """Stages per pipeline rank."""
    recompute: Recompute | None = None
    """Compute again in the backward pass: nothing, the attention core, or whole layers."""
    recompute_method: RecomputeMethod | None = None
    """With `full`. `uniform`: all layers, in groups of `recompute_layers`. `block`: that many layers per stage."""
    recompute_layers: Count | None = None
    """See `recompute_method`."""


class ClusterSettings(Section):
    device: Literal["auto", "cpu", "cuda", "xpu", "hpu"] = "auto"
    """What runs it. ROCm is `cuda`."""
    hardware: str | None = None
    """What the planner assumes: a profile's name or file. Default: this machine."""
    network_gbps: Positive | None = None
    """Gigabits per second between nodes, per node. Default: the profile's."""
    nodes: Count = 1
    """Machines."""
    devices_per_node: Count | None = None
    """On cpu: processes, which may outnumber the cores. Default: the layout's; all accelerators; up to 4 on cpu."""
    memory_limit_gib: Positive | None = None
    """Per device; enforced, on cpu too."""
    launcher: Literal["local", "ssh", "slurm"] = "local"
    """`ssh` and `slurm` are reserved."""


class RunSettings(Section):
    dir: Folder = "runs/default"
    """Holds everything that the run writes."""
    save_every: Natural = 1000
    """Steps between checkpoints; 0 is none. The last step is always saved."""
    keep_last: Count | None = 3
    """Checkpoints kept; null keeps all."""
    keep_every: Count | None = None
    """Milestones: steps that are a multiple of this are saved and kept for good."""
    keep_steps: Annotated[list[Count], Listed] = []
    """Milestones: these steps are saved and kept for good."""
    eval_every: Natural = 1000
    """Steps between validations, with one more at the last step; 0 is none at all."""
    eval_batches: Count = 10
    """Global batches per validation, at most."""
    kill_switch: str | None = None
    """Reserved: a file whose presence stops the run."""


class AnyConfig(Section):
    """Every section but the model and its data. Alone, it is for a script whose model is its own affair, which can be
    tuned and run, but not planned.
    """

    train: TrainSettings
    optimizer: OptimizerSettings = OptimizerSettings()
    layout: LayoutSettings = LayoutSettings()
    cluster: ClusterSettings = ClusterSettings()
    backend: BackendSettings = BackendSettings()
    tune: TuneSettings = TuneSettings()
    run: RunSettings = RunSettings()

    _origins: dict[str, str] = PrivateAttr(default_factory=dict)  # dotted key: the file that set it
    _imported: Imported | None = PrivateAttr(None)

    def __eq__(self, other: object) -> bool:
        """Where the values came from makes no difference."""
        return isinstance(other, AnyConfig) and self.model_dump() == other.model_dump()

    def value(self, key: str) -> Any:
        found: Any = self
        for part in key.split("."):
            found = getattr(found, part)
        return found

    def blame(self, key: str, problem: str) -> InputError:
        """An error that names the key, its value and the file that set it."""
        return InputError(describe_setting(key, self.value(key), self._origins, problem))

    def updated(self, **sections: dict[str, Any]) -> Self:
        """A copy with some keys of some sections replaced by values that are known to be valid."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        )

    @property
    def num_devices(self) -> int:
        return self.cluster.nodes * (self.cluster.devices_per_node or 1)


class _ModelAndData(Section):
    model: ModelSettings
    data: DataSettings


class Config(AnyConfig, _ModelAndData):
    """The last base's sections come first, in files and in messages."""


SomeConfig = TypeVar("SomeConfig", bound=AnyConfig)


def describe_setting(key: str, value: Any, origins: dict[str, str], problem: str) -> str:
    origin = next((origin for name, origin in origins.items() if f"{name}.".startswith(f"{key}.")), None)
    shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return f"{origin + ': ' if origin else ''}{key} = {shown} {problem}"
