"""Arguments in, one api call, output out."""
