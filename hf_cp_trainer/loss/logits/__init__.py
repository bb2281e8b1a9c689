"""Logits that stay sharded, under any loss.

A long sequence's logits fit on no GPU: a million tokens with a vocabulary of 150,000 take 300 GB in bf16. But nearly
every loss treats each token alone until it has reduced the vocabulary axis, and what is left then is small. So the
loss gets a lazy tensor, which records what is done to it as a graph:

    logits = model(**batch).logits         Shard -> Projection           The head has not run yet.
    x = logits[:, :-1]                                                   A view only chooses other tokens of the node.
    x = (x / 2).log_softmax(-1)            -> Map -> Map                 Each operation on single tokens adds a node.
    y = x.gather(-1, labels[..., None])    -> Map, which is evaluated    `y` is an ordinary tensor, on every rank.

To evaluate a node, each rank runs the graph on its share of the tokens, a chunk at a time, and the ranks all-gather the
narrow results. Backward runs each chunk again, so no logits are ever kept. An operation that looks across tokens, such
as `logits.mean(1)`, cannot be recorded. It gets the full tensor, which is exact and takes its memory on every rank.

Reductions of the same logits share the head's passes. Forward also computes the reductions that followed in the step
before, and backward waits until it has the gradients of all.

- The data structure: `graph`.
- Recording: `tensor` dispatches each call to `views`, `operations` or `in_place`.
  `functions` catches custom autograd functions.
- Running: `evaluate` orders the nodes as a `program`, and gives that to `forward` and `backward`. They line programs up
  in `passes`, with an `assignment` of the tokens to the ranks, and run those in `chunks`. `head` calls the model's head
  as the model's own call would have.
- Computing ahead: `forecast` says which reductions will follow, each as a `recipe`. A `ledger` keeps their results.
"""
