"""Commands that install an extra's packages. They name those, since this project is on no package index."""

import shlex

# As in pyproject.toml, which a copy that runs uninstalled may lack.
EXTRAS = {
    "nvcc": ["cuda-toolkit[nvcc,cccl,crt,nvvm]==13.0.*"],
    "hidet": ["hidet>=0.6.1", "gitpython<3.3"],
    "search": ["xgboost-cpu>=3"],
    "tensorrt": ["tensorrt-cu13>=10,<12"],
    "transformers": ["transformers>=5.17"],
}


def install_command(extra: str) -> str:
    return shlex.join(["pip", "install", *EXTRAS[extra]])
