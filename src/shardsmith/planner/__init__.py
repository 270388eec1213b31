"""The planner: which layouts a job can have, and the step time and memory of each, before anything runs.

| Modules | Job |
|---|---|
| `hardware`, `machine`, `traits`, `setting` | Describe the devices, the trainer and the job |
| `rates`, `layer_time`, `data_parallel`, `muon`, `step_time`, `waiting` | Predict time |
| `activations`, `memory` | Predict memory |
| `predictor`, `uncertainty` | Join the two predictions, with their uncertainty |
| `space`, `survey`, `choice`, `deadline`, `advice`, `holds` | Search the layouts, choose one, and advise the user |
| `calibration`, `peers` | Turn measurements of devices into a profile |
| `tables`, `runs`, `likelihoods`, `learning` | Read past runs, and learn from them |
"""
