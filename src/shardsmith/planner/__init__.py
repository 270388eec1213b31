"""The space of layouts, and what each will cost."""
