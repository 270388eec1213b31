"""DeepSpeed: its JSON config, and the scripts that take one. GPT-NeoX and Megatron-DeepSpeed use the same engine."""
