"""The one model of a rank's memory, for a running step and for `hf-cp-trainer plan`."""
