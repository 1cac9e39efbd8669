"""Chess training data, from files to batches.

1. `files` finds the files and divides each into blocks, once `formats` has recognised it and
   `score_check` has looked at its labels.
2. `blocks` reads a block, and `decode` has C turn it into filtered samples.
3. `shuffle_buffer` fills buffers with the samples of random blocks, and draws from them.
4. `mixing` combines the draws from several sets of files by their weights.
5. `batch` holds the samples' features and targets, and `loader` sends batches to the device.

`plugin` replaces steps 2 to 4 with a user's library. `settings` configures every step, and all
random order comes from `permutation`. Steps 1 to 3 don't import torch.
"""
