import multiprocessing
import os
import tempfile

import torch

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TQDM_DISABLE="1", HF_HUB_DISABLE_TELEMETRY="1")
_CACHE = tempfile.TemporaryDirectory()  # of the data check, in place of the user's
os.environ["HF_ASSETS_CACHE"] = _CACHE.name
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before a fork
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
# Ranks fork from a server that has done the slow imports once, so each test can afford fresh processes.
multiprocessing.set_forkserver_preload([
    "hf_cp_trainer.cli.train", "hf_cp_trainer.integrations.accelerate.accelerator",
    "hf_cp_trainer.verification.compare", "peft", "pytest", "datasets", "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer",
    "torch.distributed.tensor.experimental", "transformers.models.llama.modeling_llama",
])  # fmt: skip
