"""The entry point of `python -m runner`."""

from runner.cli import main

main(prog_name="runner")
