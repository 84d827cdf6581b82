"""What setup.cfg can't say: which MXNet to require, and where the start-up hook goes."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py

REQUIRED = ["attrs>=22.2", "numpy>=1.23", "pooch>=1.7", "tqdm>=4.64"]
# CUDA 11.7, which the wheel was built with. They supply every library but the driver's.
NVIDIA = [
    "nvidia-cublas-cu11==11.10.3.66",
    "nvidia-cuda-nvrtc-cu11==11.7.99",
    "nvidia-cuda-runtime-cu11==11.7.99",
    "nvidia-cudnn-cu11==8.5.0.96",
    "nvidia-cufft-cu11==10.9.0.58",
    "nvidia-curand-cu11==10.2.10.91",
    "nvidia-cusolver-cu11==11.4.0.1",
    "nvidia-cusparse-cu11==11.7.4.91",
    "nvidia-nccl-cu11==2.14.3",
    "nvidia-nvtx-cu11==11.7.91",
]


def mxnet(wheel):
    # The wheel asks for numpy<2, which pip would compile on Python 3.13 and later. There it is installed with
    # --no-deps (see docs/install.md), so its other requirements are named here.
    return [
        f"{wheel}==1.9.1; python_version < '3.13'",
        "graphviz>=0.8.1,<0.9; python_version >= '3.13'",
        "requests>=2.20,<3; python_version >= '3.13'",
    ]


VARIANTS = {"cpu": mxnet("mxnet"), "cu117": mxnet("mxnet-cu117") + NVIDIA, "none": []}


class BuildWithHook(build_py):
    """Put mxtrain.pth at the top of the wheel, which is site-packages once installed."""

    def run(self):
        super().run()
        # An editable wheel drops the build folder, and is made of what the install command's folder holds.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("mxtrain.pth", os.path.join(top, "mxtrain.pth"))


variant = os.environ.get("MXTRAIN_MXNET") or "cpu"
if variant not in VARIANTS:
    raise SystemExit(f"MXTRAIN_MXNET is {variant!r}, but must be one of: {', '.join(VARIANTS)}.")
setup(install_requires=REQUIRED + VARIANTS[variant], cmdclass={"build_py": BuildWithHook})
