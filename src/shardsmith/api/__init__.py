"""The verbs. Each resolves a config and composes the packages below.

A verb is the function behind a command, such as `train` or `plan`. Most verbs that need ranks have a twin whose name
ends in `_with`, which does the work on a launcher that is already open.
"""
