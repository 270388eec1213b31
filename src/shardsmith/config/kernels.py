"""The kernels' working sizes. They decide memory, so the model and the planner both read them here."""


def attention_tile(keys: int) -> int:
    """Query positions per product on the CPU; measured. Each tile passes over the keys, and half wastes a square."""
    return 64 if keys <= 512 else 128 if keys <= 2048 else 256


def keeps_attention_probabilities(keys: int, element_bytes: int) -> bool:
    """On the CPU. Up to this size they take about as much memory as the rest of a layer's activations."""
    return keys * element_bytes <= 2048


def loss_chunk_tokens(tokens: int, width: int, on_cpu: bool) -> int:
    """Tokens whose logits exist at once: enough for an efficient product.

    Several chunks need an fp32 sum of the table's gradient, which is as large as the logits of 2 x `width` tokens. So
    fewer tokens than that take less memory, and less time, as one chunk.
    """
    usual = 512 if on_cpu else 4096
    return tokens if tokens <= 2 * width else -(-tokens // max(2, -(-tokens // usual)))
