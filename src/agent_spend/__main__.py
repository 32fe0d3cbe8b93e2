import sys

from agent_spend._cli.main import main

sys.exit(main())
