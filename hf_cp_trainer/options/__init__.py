"""The commands' options, as groups of flags. Nothing here imports torch, so that the command line answers at once."""
