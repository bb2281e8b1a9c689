"""Computing a loss without the full logits.

`logits/` keeps them sharded under any loss. `standard` and `chunked` are the faster path of the model's own loss.
"""
