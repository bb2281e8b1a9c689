"""Logits that stay sharded, under any loss.

To a loss, `tensor.ShardedLogits` is the whole rows' logits. What it does to each token alone is only recorded: `views`
renumber the tokens, and `operations` add to a `graph`. An operation that removes the vocabulary axis runs the graph
(`evaluate`): each rank applies the `head` to its share, a chunk at a time, and the small result is gathered.
"""
