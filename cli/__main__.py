"""`python -m megaferry.cli`."""

from .app import main

main()
