"""The flags of Megatron-LM and Megatron-DeepSpeed, which FlagScale's files hold too.

Reading turns a job's flags into native settings, and starts in `reading.py`. Writing turns a config into changes to
those flags, and starts in `writing.py`. A module that says "both ways" does the two for one topic.

Its `read_...` functions take the flags as `keys`, and record native settings in a `reading`. There, `put` records a
value with the flag that gave it, and `assume` a default. `note` records a flag that our trainer does not follow, and
`lack` one that also changes what is learned. `reading.later` holds the user's native overrides, and `reading.final`
gives a size as it will stand after them. A flag that nothing has asked `keys` for is reported as unknown, so a call of
`keys.find` or `keys.matching` whose result is dropped only marks flags as known.

Its `..._flags` functions return changes, such as `{"swiglu": True, "window_size": None}`, in which None and False
remove a flag. Its `..._groups` functions return such changes in named groups. A group is written only if it differs
from what the user's own flags already mean. `untold` makes a group whose writing is refused with an error.

An `Edition` says which release or fork of Megatron the job is for, by the features that it has.
"""
