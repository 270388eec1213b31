"""Shardsmith's own trainer: its layout rules, its trials and its rehearsals."""
