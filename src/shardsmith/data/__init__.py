"""Lists and tokenizes the training data, and maps each sample's number to its tokens.

The data passes through these forms:

1. An *entry* is one item of `data.paths`. `listing` turns it into a `Match`, which names its files.
2. `sources` tokenizes and checks the files, and gives `Source`s: runs of tokens with a weight. The tokens of one file
   within a source are a `Part`, which later starts of the run recognise by its digest.
3. `mixing` groups the parts into `Stream`s, each with its own held-out splits and its own position. A `DataOrder` holds
   the streams, and the history of their weights.
4. `samples` reads the window of tokens that the order gives for a sample's number.

Checkpoints store the order and the digests, so the arithmetic behind them must never change.
"""
