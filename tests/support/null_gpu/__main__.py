"""Runs a command on the null GPU: `python -m support.null_gpu COMMAND...`, with `tests` on the Python path."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support.null_gpu import LIBRARY_VARIABLE
from support.null_gpu.build import build


def environment(folder):
    """Return the variables that put a process on the null GPU, which is built in `folder`.

    Its caches are its own, since what it times is nonsense that must never reach a real card's profile or kernels.
    The kernels are kept beside the Python environment, so that a second run is quick.
    """
    library = build(folder / "lib")
    return {
        LIBRARY_VARIABLE: str(library),
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(Path(sys.prefix, "null-gpu-kernels")),
        "TRITON_CACHE_DIR": str(Path(sys.prefix, "null-gpu-kernels", "triton")),
        "TORCHINDUCTOR_MAX_AUTOTUNE": "0",  # tuning FlexAttention's tiles builds twenty kernels in place of two
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the tests run side by side, and a pool of workers starts slowly
    }


def main():
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as folder:
        ended = subprocess.run(sys.argv[1:], env=os.environ | environment(Path(folder)))
    sys.exit(ended.returncode)


if __name__ == "__main__":
    main()
