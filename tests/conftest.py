import multiprocessing
import os

import torch

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TQDM_DISABLE="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
# Ranks fork from a server that has done the slow imports once, so each test can afford fresh processes.
multiprocessing.set_forkserver_preload([
    "hf_cp_trainer", "peft", "pytest", "datasets", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer",
    "torch.distributed.tensor.experimental", "transformers.models.llama.modeling_llama",
])  # fmt: skip
