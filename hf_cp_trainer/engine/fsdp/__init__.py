"""FSDP2 as context parallelism needs it: safe `units`, whole `gradients`, and a sharded model that stays `usable`."""
