"""Reading a model without changing it.

- `loading` and `ports` load a published checkpoint.
- `parts` finds its decoder, head and towers, and `families` holds what cannot be found out.
- `introspection` and `users_code` tell the user's code from the libraries'.
- `probe` refuses a model that would not train exactly, within the limits in `tolerances`.
- `settings` and `lazy_tensor` serve the code that runs a part of the model later than the model asked for it.
"""
