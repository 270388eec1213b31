"""Builds the null GPU's library for the PyTorch and the Triton at hand. It needs gcc and nm."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

_SOURCES = sorted(Path(__file__).with_name("card").glob("*.c"))
_LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")  # by which Triton links to it, and PyTorch opens NVML

_REPLACED = re.compile(r"__cuda|cuda[A-Z]|cublas|nccl|cudnnBackend|cudnnSetStream|cudnnDestroy$")
# These need no card, so the real libraries go on answering them.
_LEFT_REAL = re.compile(
    r"GetErrorString|GetErrorName|ncclGetLastError|RuntimeGetVersion|LtGetVersion|ncclGetVersion"
    r"|LtMatmulDesc|LtMatmulPref|LtMatrixLayout"
)


def _folder_of(package):
    return Path(find_spec(package).origin).parent


def _functions_to_replace(headers):
    """Return the names of the functions that PyTorch or Triton may call, and that would need a card."""
    torch = _folder_of("torch")
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *torch.glob("lib/lib*.so")], text=True)
    linked = {name for name in re.findall(r" U (\w+)", symbols) if _REPLACED.match(name)}

    # The driver's functions and NVML's are looked up while running, so only the headers name them.
    driver_header = (headers / "cuda.h").read_text()
    driver = re.findall(r"CUDAAPI (cu\w+)\(", driver_header)
    versioned = re.findall(r"\bcu\w+_v\d\b", driver_header)
    nvml = re.findall(r"_\((nvml\w+)\)", (torch / "include/c10/cuda/driver_api.h").read_text())
    names = {*linked, *driver, *versioned, *nvml, "nvmlInit"}
    return sorted(name for name in names if not _LEFT_REAL.search(name))


def build(folder):
    """Build the library in `folder`, and return its path."""
    # The structures must be those of PyTorch's own CUDA. Its wheel lacks the compiler's headers, which Triton has.
    headers = _folder_of("torch").parent / "nvidia/cu13/include"
    includes = [f"-I{headers}", f"-I{_folder_of('triton') / 'backends/nvidia/include'}"]
    folder.mkdir(parents=True, exist_ok=True)
    stubs = folder / "stubs.c"
    definitions = [f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in _functions_to_replace(headers)]
    stubs.write_text("".join(definitions))

    library = folder / _LIBRARY
    options = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC", *includes, f"-Wl,-soname,{_LIBRARY},-Bsymbolic"]
    subprocess.run(["gcc", *options, "-o", library, *_SOURCES, stubs], check=True)
    for name in _OTHER_NAMES:
        (folder / name).symlink_to(_LIBRARY)
    return library
