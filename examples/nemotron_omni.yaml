# LoRA on Nemotron-3-Nano-Omni, on 8 GPUs: four replicas of cp=2, and each layer's experts spread over all eight.
#
#     hf-cp-trainer train --config examples/nemotron_omni.yaml
#
# It has run only on the CPU, on a shrunk checkpoint that has the published files' keys.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
data: rows.jsonl
output_dir: outputs/nemotron_omni

num_processes: 8
cp: 2
ep: 8

# The adapters go on attention, Mamba2's input and the shared experts.
# The towers and the routed experts stay frozen.
lora: true
activation_checkpointing: true
