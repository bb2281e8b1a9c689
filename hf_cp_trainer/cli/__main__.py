"""The entry point of `python -m hf_cp_trainer.cli`, which launchers use."""

import sys

from hf_cp_trainer.cli import main

sys.exit(main())
