"""`python -m bharal` is the `bharal` command."""

from bharal.cli.app import main

if __name__ == "__main__":
    main()
