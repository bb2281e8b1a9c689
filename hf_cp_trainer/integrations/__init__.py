"""The engine's two faces, `trainer` and `accelerator`, and what they share. Only this package knows those libraries.

`trl/` has what single TRL trainers need beyond `trainer`.
"""
