"""The batched evaluator's rules for Hugging Face's libraries.

`programs/extensions.py` loads a module here when it meets one of that library's objects. `arrow`
reads a `datasets.Dataset`. `rules` finds the rule for a function of transformers, in `tokenizing`
or `collators`, and both of those use `padding`. `libraries` notices replaced code.
"""
