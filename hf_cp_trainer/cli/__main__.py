import sys

from hf_cp_trainer.cli import main

sys.exit(main())
