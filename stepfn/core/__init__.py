"""The state, `Grads`, batches and the two kinds of layer: what combinators are made of."""
