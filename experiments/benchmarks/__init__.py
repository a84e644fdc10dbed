"""Each benchmark runs a peer beside sae-jax on the same work."""
