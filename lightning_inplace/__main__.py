"""`python -m lightning_inplace`, the form that torchrun can start."""

from lightning_inplace.integrations.command.cli import main

if __name__ == "__main__":
    main()
