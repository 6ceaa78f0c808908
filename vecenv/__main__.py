import sys

from vecenv.cli import main

sys.exit(main())
