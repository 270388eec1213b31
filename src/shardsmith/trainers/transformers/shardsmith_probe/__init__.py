"""Runs a user's script with hooks in transformers' `Trainer`. `start.py` is the program.

This package is copied into a trial's folder, and runs in the user's Python, which may be older and may lack Shardsmith.
So it imports nothing of ours, and imports PyTorch and transformers only after the script has.

It is told what to do by its *orders*, a JSON object with these keys, each of which may be left out:

| Key | Meaning |
|---|---|
| `arguments` | The `TrainingArguments` to set |
| `accelerate` | The options of the `accelerate launch` that would have started the script |
| `folder` | Makes this start a trial or a survey, which writes only there |
| `steps` | The updates after which a trial ends. Without it, the start is a survey |
| `layout` | The layout keys that the trial must turn out to have |
| `longest` | The indices of the longest samples, which the trial must also meet |
"""

FINDINGS_FILE = "findings.json"  # which a survey leaves in its folder
STEP_MARK = "shardsmith step: "  # in a trial's output, before each step's JSON
