"""The MLP and the mixture of experts. Their fields mean what they do in `Shape`."""

from dataclasses import dataclass

from shardsmith.architecture.specs import (
    ByOperator,
    Cost,
    Load,
    Matmul,
    Part,
    Tensors,
    TensorSpec,
    linear_tensors,
    within,
)

GATED = ("swiglu", "geglu", "clamped_swiglu")


@dataclass(frozen=True)
class MlpSpec(Part):
    hidden: int
    ffn_hidden: int
    activation: str
    mlp_bias: bool
    init_std: float
    residual_std: float

    @property
    def tensors(self) -> Tensors:
        up = TensorSpec((self.ffn_hidden, self.hidden), self.init_std, split=0)
        down = TensorSpec(up.shape[::-1], self.residual_std, split=1)
        gate = linear_tensors("gate", up, self.mlp_bias) if self.activation in GATED else {}
        return gate | linear_tensors("up", up, self.mlp_bias) | linear_tensors("down", down, self.mlp_bias)

    def cost(self, load: Load) -> Cost:
        return self._cost(load, load.tokens, self.ffn_hidden / load.tp, groups=1)

    def _cost(self, load: Load, rows: float, width: float, groups: float) -> Cost:
        hidden, gated, wide = self.hidden, self.activation in GATED, rows * width * load.element
        up, down = Matmul(rows, hidden, width * (1 + gated), groups), Matmul(rows, width, hidden, groups)
        kept = wide * ((3 if load.fuses_gate else 4) if gated else 2)
        result = 0 if load.is_compiled and gated and self.activation != "swiglu" else wide  # those are computed again
        kept -= wide - result
        scratch = wide * (1 + gated) + 2 * load.tokens * hidden * load.element
        if load.widens:  # fp32 copies of the widest matmul's operands and result
            scratch += 4 * (rows / groups * (up.width_out + hidden) + up.width_out * hidden) - wide
        deferred, results = 2 * load.stream + wide * (2 + gated), ByOperator(pointwise=wide * (1 + gated))
        return Cost((up, down), wide * (2 + gated), kept, scratch, deferred, results=results, operands=result)


@dataclass(frozen=True)
class ExpertsSpec(MlpSpec):
    experts: int
    top_k: int
    normalize_top_k: bool
    router: str
    router_bias: bool
    balance_bias: bool
    expert_groups: int
    top_groups: int
    routed_scale: float
    shared_ffn_hidden: int
    shared_gate: bool
    layers: int  # the balancing loss is a mean over these, and per sequence
    seq_len: int

    @property
    def tensors(self) -> Tensors:
        one = {name: tensor._replace(is_expert=True) for name, tensor in super().tensors.items()}
        one = {name: tensor._replace(is_partial=tensor.split is None) for name, tensor in one.items()}
        router = TensorSpec((self.experts, self.hidden), self.init_std, is_partial=True, is_table=True)
        tensors = linear_tensors("router", router, self.router_bias)
        if self.balance_bias:
            tensors["balance_bias"] = TensorSpec((self.experts,), is_state=True)
        if self.shared:
            tensors |= within("shared", self.shared.tensors)
            tensors |= {"shared_gate.weight": TensorSpec((1, self.hidden), self.init_std)} if self.shared_gate else {}
        return tensors | {f"experts.{expert}.{name}": one[name] for expert in range(self.experts) for name in one}

    @property
    def shared(self) -> MlpSpec | None:
        options = self.activation, self.mlp_bias, self.init_std, self.residual_std
        return MlpSpec(self.hidden, self.shared_ffn_hidden, *options) if self.shared_ffn_hidden else None

    def costs(self, load: Load) -> tuple[Cost, ...]:
        if not self.shared:
            return (self.cost(load),)
        # It keeps its input, unless that is the router's fp32 one, and a gate keeps its output.
        shared, is_routers = self.shared.cost(load), load.stream == 4 * load.tokens * self.hidden
        return self.cost(load), shared._replace(kept=shared.kept + load.stream * (1 - is_routers + self.shared_gate))

    def cost(self, load: Load) -> Cost:
        """With even routing."""
        tokens = load.tokens * load.expert_tp / load.tp
        rows = tokens * max(self.top_k, 1)
        mlp = self._cost(load, rows, self.ffn_hidden / load.expert_tp, groups=max(self.experts / load.ep, 1))
        routed = rows * self.hidden * load.element
        sorting = routed * (9 if load.ep > 1 else 5)  # tokens by expert and back, and weighting them
        # Each row as it reaches its expert and as it comes back, and the router's fp32 input in place of the part's.
        kept = 2 * routed + tokens * (4 * self.hidden + 8 * self.experts) - load.stream
        travelled = 2 * routed * (load.ep > 1)
        gathered = tokens * self.hidden * load.element * (load.stream < tokens * self.hidden * load.element)
        narrow = (travelled or routed) + gathered
        results, operands = ByOperator(mlp.results.pointwise + narrow, narrow, travelled), mlp.operands
        if load.by_module:  # it weights a row inside its expert, and so keeps none that comes back
            kept, results, operands = kept - routed, ByOperator(mlp.results.pointwise + routed), operands + routed
        sizes = mlp.traffic + sorting, mlp.kept + kept, mlp.scratch + routed
        return Cost(mlp.matmuls, *sizes, 0, routed, results, operands)
