"""The kernels' working sizes. They decide memory, so the model and the planner both read them here."""

ATTENTION_TILE = 64  # query positions per product on the CPU; measured


def keeps_attention_probabilities(keys: int) -> bool:
    """On the CPU. Up to this length they take about as much memory as the rest of a layer's activations."""
    return keys <= 512


def loss_chunk_tokens(tokens: int, on_cpu: bool) -> int:
    """Tokens whose logits exist at once: never all of them, yet enough for an efficient product."""
    num_chunks = max(2, -(-tokens // (512 if on_cpu else 4096)))
    return -(-tokens // num_chunks)
