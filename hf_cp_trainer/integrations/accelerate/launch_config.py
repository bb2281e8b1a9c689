"""Writing a config for Accelerate's launcher."""

from hf_cp_trainer.tensors import ceil_div


def accelerate_config(
    ranks: int, ranks_per_node: int, cp: int, mixed_precision: str, tp: int = 1, shards_checkpoints: bool = False
) -> dict[str, object]:
    """Return the content of a config file for `accelerate launch`. Several ranks shard the weights with FSDP2.

    Args:
        ranks: The number of GPUs, over all nodes.
        ranks_per_node: The number of GPUs on each node.
        cp: The size of a CP group. It divides `ranks`.
        mixed_precision: Accelerate's name for it, such as `"bf16"`.
        tp: The size of a TP group.
        shards_checkpoints: Each rank saves its own shards, so that no host holds all of the optimizer.
    """
    config: dict[str, object] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if ranks > 1 else "NO",
        "mixed_precision": mixed_precision,
        "dynamo_backend": "no",
        "num_machines": ceil_div(ranks, ranks_per_node),
        "num_processes": ranks,
    }
    if ranks > 1:
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_cpu_ram_efficient_loading": False,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT" if shards_checkpoints else "FULL_STATE_DICT",
        }
        config["parallelism_config"] = {
            "parallelism_config_cp_size": cp,
            "parallelism_config_dp_shard_size": ranks // cp // tp,
            **({"parallelism_config_tp_size": tp} if tp > 1 else {}),
            "parallelism_config_cp_comm_strategy": "alltoall",
        }
    return config
