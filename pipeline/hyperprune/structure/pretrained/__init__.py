"""Handing a cut transformers model back: finding the config that describes it.

`sizes` learns what each number of a config sets, by building models without weights (`building`).
`describing` solves for the numbers that give a cut model's shapes, and `proof` compares the outputs. `saving`
makes the model's `save_pretrained` right. transformers is imported only for a model that is one of its own.
"""
