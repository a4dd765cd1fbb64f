"""Makes ``python -m raydecode`` run the command."""

from raydecode.cli import main

main(prog_name="raydecode")
