"""The child process that holds an LLVM module and runs passes on it.

LLVM may abort, which then ends this process and not the environment's.
"""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from rollcast.envserver.envs.llvm import features
from rollcast.envserver.envs.llvm.passes import PASSES
from rollcast.runtime.lifeline import Channel, run_child, set_watchdog

_GLOBAL = re.compile(r'@(?:"[^"]*"|[\w.$-]+)')


@cache
def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine()


class ModuleOptimizer:
    """An LLVM module that is being optimised, with its current text."""

    def __init__(self, bitcode: bytes) -> None:
        self.module = llvm.parse_bitcode(bitcode, llvm.create_context())
        self.text = str(self.module)

    def run(self, name: str) -> bool:
        """Run the pass called `name`, and return whether the module changed."""
        if name == "inline-once":
            self._mark_single_use_functions_inline()
        # Reusing a pass manager can abort, and a reused pass builder gets slower, so make new ones.
        manager = llvm.create_new_module_pass_manager()
        getattr(manager, f"add_{PASSES[name]}_pass")()
        tuning = llvm.create_pipeline_tuning_options()
        manager.run(self.module, llvm.create_pass_builder(_machine(), tuning))
        before = self.text
        self.text = str(self.module)
        return self.text != before

    def _mark_single_use_functions_inline(self) -> None:
        """Mark the local functions that are used once as `alwaysinline`.

        Such a function disappears once it is inlined, so the program never grows.
        """
        mentions = Counter(_GLOBAL.findall(self.text))
        names = (
            _GLOBAL.findall(head.partition("\n")[0])[0] for head in self.text.split("\ndefine ")[1:]
        )
        defined = (function for function in self.module.functions if not function.is_declaration)
        for function, name in zip(defined, names, strict=True):
            is_local = function.linkage in (llvm.Linkage.internal, llvm.Linkage.private)
            if (
                is_local
                and mentions[name] == 2
                and b"noinline" not in b"".join(function.attributes)
            ):
                function.add_function_attribute("alwaysinline")


def main(spec: dict[str, Any], parent: Channel) -> None:
    """Load a module or run a pass for each request, and reply with the module's features."""
    observe = features.autophase if spec["features"] == "autophase" else features.instcount
    while True:
        request = parent.receive(None)
        set_watchdog(spec["timeout_s"])
        if "load" in request:
            program = ModuleOptimizer(Path(request["load"]).read_bytes())
        changed = "load" in request or program.run(request["pass"])
        if changed:
            counts = observe(features.bodies(program.text))
        set_watchdog(0)
        parent.send({"features": counts, "changed": changed})


if __name__ == "__main__":
    run_child(main)
