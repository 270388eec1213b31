"""With this folder on PYTHONPATH, an unchanged torchtitan 0.2 trains on CPU ranks. It expects an accelerator."""

import runpy
import sys
from pathlib import Path

as_an_accelerator = runpy.run_path(str(Path(__file__).with_name("accelerator.py")))["as_an_accelerator"]


def without_triton():
    """Its one Triton kernel has a plain twin. PyTorch must not see the stand-in, so that is there for one import."""
    from functools import partial
    from importlib import util
    from unittest.mock import MagicMock

    path = Path(util.find_spec("torchtitan").origin).parent / "models/moe/kernels.py"
    spec = util.spec_from_file_location("torchtitan.models.moe.kernels", path)
    stand_ins = {name: MagicMock() for name in ("triton", "triton.language") if name not in sys.modules}
    sys.modules.update(stand_ins)
    spec.loader.exec_module(kernels := util.module_from_spec(spec))
    for name in stand_ins:
        del sys.modules[name]
    kernels.generate_permute_indices = partial(kernels.generate_permute_indices, use_cpu=True)
    sys.modules[spec.name] = kernels


if any("torchtitan" in word for word in sys.orig_argv) and "torch.distributed.run" not in sys.orig_argv:
    as_an_accelerator()
    without_triton()
