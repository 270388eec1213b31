"""What the trainers share: reading and writing their configs and launch scripts, starting them, and reading logs."""
