"""The output of a linear head, put off so that a loss can take it a few tokens at a time.

| File | What |
|---|---|
| `head.py` | Makes a model's `nn.Linear` return lazy logits, and notes what becomes of them |
| `lazy.py` | The tensor that stands for them |
| `spellings.py` | Which calls of torch need no values, or only one token's at a time |
| `deferred.py` | The recipe that a lazy tensor holds, and the program made from it |
| `chunked.py` | Runs a program, and takes its gradient. All fused losses end there |
| `kernels.py` | Compiles a program for a GPU |
| `labels.py` | Lets the host know which rows of a GPU's logits have a label |
| `opaque.py` | Hides that loop from a compiler |
| `per_token.py` | The public way in |
| `users_function.py`, `traced.py` | Its function, uncompiled and in a graph |
"""
