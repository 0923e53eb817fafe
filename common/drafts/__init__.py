"""The draft models. Each algorithm is a folder whose `options.py` declares it.

Words that this package keeps apart:

    token index      a token's place among all tokens of a batch, whose samples lie end to end
    position         a token's place in its own sample, which is what rope sees
    anchor           a token from which a draft starts to guess
    depth            how far a guess lies from its anchor: depth 0 is the first drafted token
    request          one sequence of a batch that is being decoded
    column           one token's slot in a KV cache

"Step" always means an optimizer step, or a verification step of the target.
"""
