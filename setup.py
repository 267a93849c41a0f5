from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="coach",
    version="0.1.0",
    description="Post-training for language models: the same run on a laptop and on a cluster",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    # The examples, with the demo's and the recipes' data, are installed as coach/examples.
    packages=[*find_packages(include=["coach", "coach.*"]), "coach.examples"],
    package_dir={"coach.examples": "examples"},
    package_data={
        "coach": ["py.typed", "__init__.pyi"],
        "coach.runs.report": ["page.html", "page.css", "page.js"],
        "coach.examples": ["**/*"],
    },
    exclude_package_data={"": ["*.pyc"]},
    install_requires=[
        "torch>=2.11,<2.17",
        "transformers>=5.17,<5.28",
        "datasets>=4",
        "docstring-parser>=0.16",
        "filelock>=4.7",
        "huggingface-hub>=1",
        "jinja2>=3.1",
        "jsonargparse>=4.40",
        "loralib>=0.1.2",
        "numpy>=1.26",
        "pandas>=2",
        "plotly>=6",
        "psutil>=5.9",
        "pyarrow>=21",
        "pyyaml>=6",
        "rapidfuzz>=3",
        "safetensors>=0.5",
        "tensorboard>=2.16",
        "tokenizers>=0.22",
        "tqdm>=4.66",
        "xxhash>=3",
    ],
    extras_require={
        "bitsandbytes": ["bitsandbytes>=0.50"],
        "colossalai": ["colossalai==0.3.6"],
        "math": ["math-verify>=0.9", "sympy>=1.13"],
        "peft": ["peft>=0.22"],
        "sentence-transformers": ["sentence-transformers>=5"],
        "textworld": ["textworld[pddl]>=1.6"],
        "triton": ["triton>=3.6"],  # torch's builds for CUDA bring it along
        "vllm": ["vllm>=0.36,<0.37"],
        "wandb": ["wandb>=0.20"],
    },
    entry_points={"console_scripts": ["coach = coach.cli.main:main"]},
)
