from jaxcov.cli.main import main

raise SystemExit(main())
