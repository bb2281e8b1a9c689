from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
TRAIN = ["peft>=0.22,<0.23", "datasets>=5.2,<6", "torchvision", "pillow", "av", "num2words", "matplotlib"]

setup(
    name="hf-cp-trainer",
    version=run_path(str(ROOT / "hf_cp_trainer/version.py"))["__version__"],
    description="Exact context parallelism for unmodified Hugging Face models, as a drop-in Trainer",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["hf_cp_trainer*"]),
    package_data={"hf_cp_trainer": ["py.typed"]},
    python_requires=">=3.11",
    install_requires=[
        "torch>=2.11,<2.17",
        "transformers>=5.27.1,<5.28",
        "accelerate>=1.16,<1.17",
        "packaging",
        "psutil",
        "python-rapidjson>=1.20",
        "pyyaml",
        "threadpoolctl",
        "tqdm",
    ],
    entry_points={"console_scripts": ["hf-cp-trainer=hf_cp_trainer.cli:main"]},
    extras_require={
        "peft": ["peft>=0.22,<0.23"],
        "datasets": ["datasets>=5.2,<6"],
        "trl": ["trl>=1.20,<1.21"],
        "4bit": ["bitsandbytes>=0.49"],
        "fp8": ["torchao>=0.18,<0.19"],
        "fast": [
            "flash-attn-4>=4.0.0b43,<4.1",
            "liger-kernel>=0.8.7,<0.9",
            "fla-core>=0.6.2,<0.7",
            "nvidia-cudnn-frontend>=1.35.1,<1.36",
        ],
        "transformer-engine": ["transformer-engine[pytorch]>=2.21,<3"],
        "train": TRAIN,
        "examples": TRAIN,
        "test": [
            *TRAIN,
            "trl>=1.20,<1.21",
            "liger-kernel>=0.8.7,<0.9",
            "bitsandbytes>=0.49",
            "torchao>=0.18,<0.19",
            "requests",
            "scipy",
            "tensorboard",
            "pytest",
        ],
    },
)
