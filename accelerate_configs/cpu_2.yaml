# Two CPU ranks split each row. On a machine with GPUs, hide them: CUDA_VISIBLE_DEVICES="" accelerate launch ...
# Do not add `use_cpu: true`, which makes Accelerate drop the parallelism settings.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: 'no'
dynamo_backend: 'no'
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: FULL_STATE_DICT
parallelism_config:
  parallelism_config_cp_size: 2
  parallelism_config_dp_shard_size: 1
  parallelism_config_dp_replicate_size: 1
  parallelism_config_cp_comm_strategy: alltoall
