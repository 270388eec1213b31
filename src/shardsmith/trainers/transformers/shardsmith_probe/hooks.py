"""The hooks that set a script's `TrainingArguments`, and that turn its `Trainer.train` into a survey or a trial."""

from __future__ import annotations

import functools
import math
import os
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from .findings import CHECKPOINTING, tuned_arguments, write_findings
from .importing import after_import
from .timing import end_all_ranks, timing_callback

_SEED = 0  # for what a script draws before it sets a seed of its own, such as a new model's weights
_LAUNCHERS_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")
# Saving and evaluating are vetoed by the callback instead, since other arguments are only valid with their strategies.
_IN_TRIALS = {
    "report_to": [],
    "push_to_hub": False,
    "resume_from_checkpoint": None,
    "eval_on_start": False,
    "auto_find_batch_size": False,  # which would hide that a layout runs out of memory
    "enable_jit_checkpoint": False,  # which saves when the trial is ended
    "disable_tqdm": True,
}


def install(orders: dict[str, Any]) -> None:
    """Put in place all the hooks that the orders call for."""
    if orders.get("accelerate") is not None:
        _set_accelerates_variables(orders["accelerate"])
    hooks = _Hooks(orders)
    after_import("transformers.training_args", hooks.hook_arguments)
    after_import("transformers.trainer", hooks.hook_trainer)
    if "folder" not in orders:
        return
    random.seed(_SEED)
    after_import("numpy", lambda numpy: numpy.random.seed(_SEED))
    after_import("torch", lambda torch: torch.manual_seed(_SEED))
    after_import("transformers.hf_argparser", hooks.hook_parser)
    after_import("trl.scripts._hf_argparser", hooks.hook_parser)  # TRL has a copy of its own
    if "steps" not in orders:
        after_import("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(_refuse_own_loop))


def _refuse_own_loop(*_: Any) -> None:
    raise RuntimeError("The script trains without transformers' Trainer. To tune it, see backend.kind=command.")


def _is_command_line(words: list[str]) -> bool:
    """Return whether the words that a parser is given are the command line's. TRL first takes out its `--config`."""
    return set(words) <= set(sys.argv) and (bool(words) or "--config" in sys.argv)


def _set_accelerates_variables(options: list[str]) -> None:
    """Set the variables by which `accelerate launch` would pass on these options and its config file."""
    from accelerate.commands import launch

    args, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args([*options, sys.argv[0]]))
    args.num_machines = 1  # for several, it would refuse the port at which these ranks already meet
    if args.use_deepspeed and not args.cpu:
        _, variables = launch.prepare_deepspeed_cmd_env(args)
    elif (args.use_fsdp or args.multi_gpu) and not args.cpu:
        variables = launch.prepare_multi_gpu_env(args)
    elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RuntimeError("`accelerate launch` would start only one process here. Use torchrun, or --num_processes 1.")
    else:
        _, variables = launch.prepare_simple_launcher_cmd_env(args)
    os.environ.update({name: value for name, value in variables.items() if name.startswith(_LAUNCHERS_PREFIXES)})


class _Hooks:
    """Carries out the orders, and remembers what the script itself had asked for."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders = orders
        self._folder = Path(orders["folder"]) if "folder" in orders else None
        self._output_dirs: list[str] = []  # the script's own
        self._parsed: list[tuple[Any, dict[str, Any]]] = []  # the arguments from the command line, with their values

    def _set(self, args: Any) -> None:
        """Set the ordered arguments, and in a trial or a survey those that keep it to its folder."""
        for name, value in self._orders.get("arguments", {}).items():
            spellings = CHECKPOINTING if name in CHECKPOINTING else [name]
            for spelling in spellings:
                setattr(args, spelling, value)
        if self._folder is None:
            return
        if args.output_dir and self._folder not in Path(args.output_dir).parents:
            self._output_dirs.append(str(args.output_dir))
        folders = {name: str(self._folder / name) for name in ("output_dir", "logging_dir")}
        for name, value in {**_IN_TRIALS, **folders}.items():
            if hasattr(args, name):
                setattr(args, name, value)

    def hook_arguments(self, module: Any) -> None:
        """Set the arguments before transformers works out what follows from them, wherever they came from."""
        post_init = module.TrainingArguments.__post_init__

        def set_and_post_init(args: Any) -> None:
            self._set(args)
            post_init(args)

        module.TrainingArguments.__post_init__ = set_and_post_init

    def hook_parser(self, module: Any) -> None:
        """Note the arguments that are parsed from the command line, since only those can be changed by a flag."""
        parse = module.HfArgumentParser.parse_args_into_dataclasses

        @functools.wraps(parse)
        def parse_and_note(parser: Any, args: Any = None, *others: Any, **named: Any) -> Any:
            results = parse(parser, args, *others, **named)
            if args is None or _is_command_line(args):
                trainers = [result for result in results if hasattr(result, "gradient_accumulation_steps")]
                self._parsed += [(result, tuned_arguments(result)) for result in trainers]
            return results

        module.HfArgumentParser.parse_args_into_dataclasses = parse_and_note

    def hook_trainer(self, module: Any) -> None:
        """Set the arguments again, in case the script has changed them since, and take over `train` for a trial."""
        trainer_class = module.Trainer
        init = trainer_class.__init__
        train = trainer_class.train

        @functools.wraps(init)
        def set_and_init(trainer: Any, model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
            if args is not None:
                self._set(args)
            init(trainer, model, args, *others, **named)

        def survey_or_time(trainer: Any, resume_from_checkpoint: Any = None, *_: Any, **__: Any) -> None:
            if "steps" in self._orders:
                _drop_reporting_callbacks(trainer)
                trainer.add_callback(timing_callback(trainer, self._orders))
                train(trainer)
            else:
                self._survey(trainer, resume_from_checkpoint)
            end_all_ranks(trainer)

        trainer_class.__init__ = set_and_init
        if self._folder:
            trainer_class.train = survey_or_time
            # A script may call these before it trains, and may then look up any metric.
            trainer_class.evaluate = lambda *_, **__: defaultdict(lambda: math.nan)
            trainer_class.save_model = lambda *_, **__: None
            trainer_class.push_to_hub = lambda *_, **__: None

    def _survey(self, trainer: Any, resumes_from: Any) -> None:
        values = tuned_arguments(trainer.args)
        takes_flags = any(args is trainer.args and parsed == values for args, parsed in self._parsed)
        folders = [resumes_from] if isinstance(resumes_from, str) else []
        write_findings(trainer, Path(self._orders["folder"]), takes_flags, [*folders, *self._output_dirs])


def _drop_reporting_callbacks(trainer: Any) -> None:
    """Remove the callbacks for services, which a script may have added by itself, whatever its `report_to` says."""
    for callback in list(trainer.callback_handler.callbacks):
        if any(base.__module__.startswith("transformers.integrations") for base in type(callback).__mro__):
            trainer.remove_callback(callback)
