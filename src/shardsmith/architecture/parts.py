"""The MLP and the mixture of experts. Their fields mean what they do in `Shape`."""

import math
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
# Reads and writes of the rows that go to experts, in the forward pass.
_LOCAL_ROUTING_PASSES = 5  # into the experts' order and back, and weighting them
_ALL_TO_ALL_PASSES = 4  # between the order of their senders and that of their experts, both ways
_RELAY_PASSES = 6  # of the rows that go to nodes: picking, summing and sending them, and adding up what returns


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

    def nodes_per_token(self, nodes: int) -> float:
        """Return how many of the nodes, on average, have one of a token's experts, if it picks them at random."""
        elsewhere = self.experts - self.experts // nodes  # the experts outside any one node
        top_k = max(self.top_k, 1)
        reached = nodes * (1 - math.comb(elsewhere, top_k) / math.comb(self.experts, top_k))
        nodes_of_its_groups = self.top_groups * math.ceil(nodes / self.expert_groups)
        return min(reached, nodes_of_its_groups)

    def cost(self, load: Load) -> Cost:
        """With even routing."""
        tokens = load.tokens * load.expert_tp / load.tp
        rows = tokens * max(self.top_k, 1)
        mlp = self._cost(load, rows, self.ffn_hidden / load.expert_tp, groups=max(self.experts / load.ep, 1))
        token_bytes = tokens * self.hidden * load.element
        routed = rows * self.hidden * load.element
        relayed = token_bytes * self.nodes_per_token(load.ep_nodes) if load.ep_nodes > 1 else 0
        passes = _LOCAL_ROUTING_PASSES + (_ALL_TO_ALL_PASSES if load.ep > 1 else 0)

        # Each row as it reaches its expert and as it comes back, and the router's fp32 input in place of the part's.
        kept = 2 * routed + tokens * (4 * self.hidden + 8 * self.experts) - load.stream
        travelled = 2 * (routed + relayed) if load.ep > 1 else 0
        gathered = token_bytes if load.stream < token_bytes else 0
        narrow = (travelled or routed) + gathered
        results, operands = ByOperator(mlp.results.pointwise + narrow, narrow, travelled), mlp.operands
        if load.by_module:  # it weights a row inside its expert, and so keeps none that comes back
            kept, results, operands = kept - routed, ByOperator(mlp.results.pointwise + routed), operands + routed
        return Cost(
            matmuls=mlp.matmuls,
            traffic=mlp.traffic + passes * routed + _RELAY_PASSES * relayed,
            kept=mlp.kept + kept,
            scratch=mlp.scratch + routed + relayed,
            routed=routed,
            results=results,
            operands=operands,
            relayed=relayed,
        )
