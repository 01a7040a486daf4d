import sys

from rollbook.cli.main import main

sys.exit(main())
