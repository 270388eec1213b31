"""DeepSpeed: its JSON config, and the scripts that take one. GPT-NeoX and Megatron-DeepSpeed use the same engine.

The engine is the object with which DeepSpeed wraps a model to train it, and which the JSON sets up. A stage, in this
package, is the ZeRO stage, from 0 to 3, which is `layout.zero`.
"""
