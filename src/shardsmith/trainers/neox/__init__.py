"""GPT-NeoX: its sets of YAML files, and its launcher. The files hold the keys of DeepSpeed's JSON too."""
