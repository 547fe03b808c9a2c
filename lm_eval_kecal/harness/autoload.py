"""Imported at every Python start-up by lm_eval_kecal.pth. Does nothing until lm_eval loads.

lm-eval 0.4.13 discovers no plugins, and a registry that is touched before its built-ins load never
gets them. So each patch runs just after the module that it concerns.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The function of patches.py that follows each module.
PATCHES = {
    "lm_eval.models": "register_model",
    "lm_eval.api.metrics": "register_metrics",
    "lm_eval.tasks.manager": "add_task_folder",
    "lm_eval.config.evaluate_config": "fill_cli_config",
    "lm_eval._cli.harness": "print_errors_plainly",
    "lm_eval.evaluator": "bind_tasks_to_model",
}


class PatchingFinder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in PATCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: "ModuleType") -> None:
                execute(module)
                from lm_eval_kecal.harness import patches

                getattr(patches, PATCHES[name])(module)

            loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchingFinder())
