"""The LLVM environment: an action runs one pass, and is rewarded for the instructions removed."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.envserver.envs.llvm.features import AUTOPHASE, OPCODES
from rollcast.envserver.envs.llvm.passes import PASSES
from rollcast.envserver.envs.llvm.programs import Programs
from rollcast.proto.spaces import MASK_KEY
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.installation.extras import require

STEPS = 45
_NAMES = list(PASSES)
_OBSERVATIONS = "autophase", "autophase-with-history", "instcount", "instcount-with-history"
_PASS_TIMEOUT_S = 60.0
_EPISODES_PER_PROCESS = 500  # llvmlite leaks a little with every pass
_SLOPE_BEYOND_CLIP = 0.001


def reward_for(before: int, after: int, start: int, oz: int, logarithmic: bool) -> float:
    """Return a pass's reward: the fall in instruction count, as a share of what -Oz removes.

    An episode's rewards add up to 1 if it ends level with -Oz. Each is softly clipped to [-1, 1].
    """

    def scale(count: int) -> float:
        return math.log(max(count, 1)) if logarithmic else float(count)

    removed_by_oz = max(scale(start) - scale(oz), 0.1 if logarithmic else 1)
    reward = (scale(before) - scale(after)) / removed_by_oz
    clipped = min(max(reward, -1), 1)
    return clipped + _SLOPE_BEYOND_CLIP * (reward - clipped)


class PassOrdering(gym.Env):
    """An episode runs `STEPS` passes on one program. docs/llvm.md describes the arguments."""

    def __init__(
        self,
        observation: str = "autophase-with-history",
        reward: str = "log",
        folder: str | None = None,
        clang_flags: Sequence[str] | str = (),
        generated: int = 200,
    ) -> None:
        require("llvm", "The LLVM environment")
        for name, choices in ((observation, _OBSERVATIONS), (reward, ("log", "linear"))):
            if name not in choices:
                raise RollcastError(f"LLVM has no {name!r}. {suggest(str(name), choices)}")
        self._kind, _, history = observation.partition("-")
        self._logarithmic = reward == "log"
        flags = clang_flags.split() if isinstance(clang_flags, str) else clang_flags
        self._programs = Programs(generated, folder, flags)
        self._programs.check_folder()
        self.task_sets = self._programs.sets
        self._default_task = self.task_sets["folder/all" if folder else "csmith/test"][0]
        self._history = np.zeros(len(PASSES) if history else 0)
        size = len(AUTOPHASE) if self._kind == "autophase" else 3 + len(OPCODES)
        highest = 1 if self._kind == "autophase" else np.inf
        self.observation_space = gym.spaces.Box(0, highest, (size + len(self._history),))
        self.action_space = gym.spaces.Discrete(len(PASSES))
        self._compiler: Child | None = None
        self._episodes = 0
        self._no_op_passes: set[str] = set()
        """The passes that have been tried on the module as it stands, and did nothing."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._episodes += 1
        if self._episodes % _EPISODES_PER_PROCESS == 0:
            self.close()
        self._task = str((options or {}).get("task", self._default_task))
        start, oz = self._programs.prepare(self._task)
        self._oz_count = self._load(oz)
        self._start_count = self._load(start)
        self._passes: list[str] = []
        self._history[:] = 0
        return self._observe(), self._mask_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        before = self._count
        name = _NAMES[action]
        try:
            self._ask_compiler({"pass": name})
        except RollcastError as error:
            print(f"{name} crashed on {self._task}: {error}", file=sys.stderr)
            self.close()
            return self._observe(), 0.0, False, True, self._final_info(crashed=True)
        self._passes.append(name)
        self._history[action : action + 1] += 1
        reward = reward_for(
            before, self._count, self._start_count, self._oz_count, self._logarithmic
        )
        terminated = len(self._passes) == STEPS
        info = self._final_info(crashed=False) if terminated else self._mask_info()
        return self._observe(), reward, terminated, False, info

    def close(self) -> None:
        if self._compiler:
            stop_children([self._compiler], grace_s=0)
            self._compiler = None

    def _load(self, bitcode: Path) -> int:
        """Load a bitcode file into the compiler process, and return its instruction count."""
        try:
            self._ask_compiler({"load": str(bitcode)})
        except RollcastError as error:
            self.close()
            raise RollcastError(
                f"llvmlite cannot load {self._task}. Take it out.\n{error}"
            ) from None
        return self._count

    def _ask_compiler(self, request: dict[str, str]) -> None:
        spec = {"features": self._kind, "timeout_s": _PASS_TIMEOUT_S}
        self._compiler = self._compiler or Child("LLVM", f"{__package__}.compiler", spec)
        self._compiler.channel.send(request)
        report = self._compiler.report(None) or {}
        self._features = report["features"]
        count_index = AUTOPHASE.index("TotalInsts") if self._kind == "autophase" else 0
        self._count = self._features[count_index]
        if report["changed"]:
            self._no_op_passes.clear()
        else:
            self._no_op_passes.add(request["pass"])

    def _mask_info(self) -> dict[str, np.ndarray]:
        """Mask the passes that did nothing, or a greedy policy would keep repeating them."""
        all_no_ops = len(self._no_op_passes) == len(_NAMES)
        allowed = [all_no_ops or name not in self._no_op_passes for name in _NAMES]
        return {MASK_KEY: np.array(allowed, np.int8)}

    def _observe(self) -> np.ndarray:
        if self._kind == "instcount":
            return np.concatenate([self._features, self._history], dtype=np.float32)
        shares = np.minimum(np.divide(self._features, self._count or np.inf), 1)
        return np.concatenate([shares, self._history / STEPS], dtype=np.float32)

    def _final_info(self, crashed: bool) -> dict[str, Any]:
        return {
            "instruction_count_init": self._start_count,
            "instruction_count_oz": self._oz_count,
            "instruction_count_final": self._count,
            "instruction_count_reduction": max(self._oz_count, 1) / max(self._count, 1),
            "crashed": crashed,
            "passes": ",".join(self._passes),
        }
