"""stepfn's own backends. It finds them through the entry-point group `stepfn.backends`."""
