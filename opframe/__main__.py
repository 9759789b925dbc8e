"""`python -m opframe` is the `opframe` command."""

from opframe.cli.main import main

if __name__ == "__main__":
    main()
