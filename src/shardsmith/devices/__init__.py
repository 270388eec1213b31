"""The only code that knows which kind of accelerator this is."""
