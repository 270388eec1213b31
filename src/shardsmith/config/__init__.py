"""The typed settings, what follows from them, and the rules for a valid layout."""
