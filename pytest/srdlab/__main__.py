import sys

from srdlab.cli import main

sys.exit(main())
