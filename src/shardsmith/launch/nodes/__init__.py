"""Joins up the starts of one command that was started once on each node, where neither srun nor ssh reaches them.

Node 0 is the *leader*. It does all that a command started once would: it searches, supervises and writes the results.
The other nodes are *followers*. For each trial or start of training, the leader gives an *order*, which holds a layout
and a few numbers. Every node builds its own job or command from that and its own config, and starts its own ranks.
A trainer that needs a survey has it first, in the same way, and every node then reads the same findings.

The nodes talk only through files in `run.dir`. A *token* is a random name that a start gives itself, which tells it
from any earlier one. *Facts* are named values that must be the same on all nodes.

    rendezvous.py   which node this is, and of how many
    messages.py     all that the nodes can say to each other
    files.py        the file that each node writes, and the reading of the others'
    group.py        how the nodes find each other, and end together
    launcher.py     how they start and end their ranks together
"""
