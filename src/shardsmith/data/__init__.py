"""Lists and tokenizes the training data, and maps each sample's number to its tokens.

The data passes through these forms:

1. An *entry* is one item of `data.paths`. `listing` turns it into a `Match`, which names its files.
2. `sources` tokenizes and checks the files, and gives `Source`s: runs of tokens with a weight. The tokens of one file
   within a source are a `FilePart`, which later starts of the run recognise by its digest.
3. `mixing` groups the parts into `Stream`s, each with its own held-out splits and its own position. A `DataOrder` holds
   the streams, and the history of their weights.
4. `samples` reads the tokens that the order gives for a sample's number, and `targets` says which of them count.

The other terms of these modules:

- A *dataset* is tokens on disk: a .bin/.idx pair, or a file of raw tokens. Its *prefix* is the pair's path without the
  suffix, or the raw file's whole path.
- A *part* is a `FilePart`, and its *origin* is the user's file, with the entry that named it.
- A *store* is a dataset in the token cache, from which a source reads text that was tokenized earlier.
- An *extent* is a range of tokens under one prefix. A stream is a list of extents, and so is a source with stores.
- A *group* is the sources that share one of `data.weights`. Without weights, all sources are one group.
- A *digest* hashes the length and some sampled blocks of tokens, so it takes as long for any size. A *checksum* reads
  every token, and is taken only of small data.
- A *start* is each time that a run begins or resumes. It lists the current sources anew, and matches them by digest to
  the *recorded* ones in the checkpoint. A stream or a source is *dropped* if the current data no longer has it.
- A *mix* is which files are trained on, and each one's share of the samples. A *phase* is a stretch of samples with one
  mix. *Units* are the streams' weights as integers, by which a `Blend` deals the samples out to them.
- The *held-out* splits are validation and test. A `Draw` is the fixed set of samples that is taken from one of them.
- An *unchecked* file is one that a run was already training on before the checks that would refuse it existed. Its
  checkpoints list such files, so that the run can go on.
- A *window* is one sample's tokens. `streams` draws how windows, blocks and sections make up a stream.
- A `ConversationStream` has no sections or blocks. Each of its samples is whole conversations, chosen by `packing`.

Checkpoints store the order and the digests, so the arithmetic behind them must never change.
"""
