"""`compile`, and the protocol that backends implement."""
