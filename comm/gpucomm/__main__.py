import sys

from gpucomm.cli.main import main

sys.exit(main())
