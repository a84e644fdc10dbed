from sae_jax.cli.main import main

main()
