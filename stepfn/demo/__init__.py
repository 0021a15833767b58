"""A small byte-level GPT, trained through a compiled step. Start reading at `train.py`."""
