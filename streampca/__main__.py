"""Runs the command line as `python -m streampca`."""

from streampca.cli import main

main(prog_name="streampca")
