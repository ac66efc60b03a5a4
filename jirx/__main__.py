"""Runs the command as `python -m jirx`."""

from jirx.cli import main

if __name__ == "__main__":
    main()
