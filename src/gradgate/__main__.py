from gradgate._cli import main

raise SystemExit(main())
