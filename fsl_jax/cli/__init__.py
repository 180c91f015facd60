"""One module per command. Each imports JAX only when it runs."""
