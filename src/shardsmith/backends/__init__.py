"""One file per trainer: config to command, output to measurement."""
