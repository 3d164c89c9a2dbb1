from jaxcov.cli.main import program

raise SystemExit(program())
