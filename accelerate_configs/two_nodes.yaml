# Two nodes of eight GPUs split each row: all-to-all inside a node, and a ring between the nodes.
# Give each node its --machine_rank, and both the first one's --main_process_ip. slurm.sh does that.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
dynamo_backend: 'no'
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
parallelism_config:
  parallelism_config_cp_size: 16
  parallelism_config_dp_shard_size: 1
  parallelism_config_dp_replicate_size: 1
  parallelism_config_cp_comm_strategy: alltoall
