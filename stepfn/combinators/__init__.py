"""The combinators, one to a file. Import them from `stepfn`."""
