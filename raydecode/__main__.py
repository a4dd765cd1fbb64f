from raydecode.cli import main

main(prog_name="raydecode")
