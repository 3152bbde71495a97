"""Runs the command as `python -m metadeconf`."""

from metadeconf.cli import main

if __name__ == "__main__":
    main()
