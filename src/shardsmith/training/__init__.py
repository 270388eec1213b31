"""What a rank does with a resolved config."""
