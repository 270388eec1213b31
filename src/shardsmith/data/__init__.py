"""Indexed files, tokenizing, and the function from a sample's number to its tokens."""
