from stoker.cli.main import main

raise SystemExit(main())
