from calm_jax.cli import main

main()
