"""Compares a paper's gradient with the recorded one. It knows no algorithm.

`step` is what a paper may read, and `settings` what it may leave open. `fit` finds the numbers of
one variant of a paper, and `search` finds the variant.
"""
