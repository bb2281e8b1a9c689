"""Preparing a model, opening a step and running one call. Nothing here knows `Trainer`, Accelerate's loops or TRL.

An `Engine` lives for the job, a `ShardedModel` for the model, a `Step` for one forward and backward, a `Call` for one
call of the model, and a `DecoderCall` for one call of its decoder. `adapters` lists every change to the model.
"""
