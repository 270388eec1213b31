"""FlagScale's Hydra trees."""
