"""All knowledge of model families: configs, weights and tokens."""
