"""Writing a config for Accelerate's launcher."""

from typing import Any


def accelerate_config(ranks: int, ranks_per_node: int, cp: int, mixed_precision: str) -> dict[str, Any]:
    config: dict[str, Any] = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP" if ranks > 1 else "NO"}
    config |= {"mixed_precision": mixed_precision, "dynamo_backend": "no"}
    config |= {"num_machines": -(-ranks // ranks_per_node), "num_processes": ranks}
    if ranks > 1:
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_cpu_ram_efficient_loading": False,
            "fsdp_state_dict_type": "FULL_STATE_DICT",
        }
        axes = {"cp_size": cp, "dp_shard_size": ranks // cp, "cp_comm_strategy": "alltoall"}
        config["parallelism_config"] = {f"parallelism_config_{name}": value for name, value in axes.items()}
    return config
