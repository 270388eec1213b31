"""The verbs. Each resolves a config and composes the packages below."""
