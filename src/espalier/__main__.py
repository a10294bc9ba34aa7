from espalier.cli import main

raise SystemExit(main())
