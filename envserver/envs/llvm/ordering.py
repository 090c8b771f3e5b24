"""The LLVM environments: an action runs passes, and is rewarded for the instructions removed."""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import msgpack
import numpy as np

from rollcast.envserver.envs.llvm.features import AUTOPHASE, OPCODES
from rollcast.envserver.envs.llvm.passes import PASSES, PIPELINES, pipeline_for
from rollcast.envserver.envs.llvm.programs import REPORT_TASKS, Programs, find_libllvm
from rollcast.proto.spaces import MASK_KEY
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.installation.extras import require

STEPS = 45
_OBSERVATIONS = "autophase", "autophase-with-history", "instcount", "instcount-with-history"
_PASS_TIMEOUT_S = 60.0
_LOADS_PER_PROCESS = 1000  # llvmlite leaks a little with every pass
_SLOPE_BEYOND_CLIP = 0.001
_RESULTS_KEPT = 512  # a search meets the same module and action again and again
_STATE = "module count _features _task _start_count _oz_count _passes _visits"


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
    """Llvm-v0: runs `STEPS` of llvmlite's passes on a program. docs/llvm.md has the arguments."""

    actions: tuple[str, ...] = tuple(PASSES)

    def __init__(
        self,
        observation: str = "autophase-with-history",
        reward: str = "log",
        folder: str | None = None,
        clang_flags: Sequence[str] | str = (),
        generated: int = 200,
    ) -> None:
        if self.actions != PIPELINES:
            require("llvm", "Llvm-v0")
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
        self._history = np.zeros(len(self.actions) if history else 0)
        size = len(AUTOPHASE) if self._kind == "autophase" else 3 + len(OPCODES)
        highest = 1 if self._kind == "autophase" else np.inf
        self.observation_space = gym.spaces.Box(0, highest, (size + len(self._history),))
        self.action_space = gym.spaces.Discrete(len(self.actions))
        self._compiler: Child | None = None
        self._loads = 0
        self._visits = [0]
        """An id of the module before each step, and now. Equal modules share an id."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._task = str((options or {}).get("task", self._default_task))
        start, oz = self._programs.prepare(self._task)
        self._oz_count = self._load(oz)
        self._start_count = self._load(start)
        self._passes: list[str] = []
        self._visits = self._visits[-1:]
        self._history[:] = 0
        return self._observe(), self._mask_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        before = self.count
        name = self.actions[action]
        try:
            self._ask_compiler({"pass": name})
        except RollcastError as error:
            print(f"{name} crashed on {self._task}: {error}", file=sys.stderr)
            self.close()
            return self._observe(), 0.0, False, True, self._final_info(crashed=True)
        self._passes.append(name)
        self._history[action : action + 1] += 1
        reward = reward_for(
            before, self.count, self._start_count, self._oz_count, self._logarithmic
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
            raise RollcastError(f"LLVM cannot load {self._task}. Take it out.\n{error}") from None
        return self.count

    def _ask_child(self, module: str, request: dict[str, Any], **spec: Any) -> dict[str, Any]:
        spec |= {"features": self._kind, "timeout_s": _PASS_TIMEOUT_S}
        self._compiler = self._compiler or Child("LLVM", f"{__package__}.{module}", spec)
        self._compiler.channel.send(request)
        return self._compiler.report(None) or {}

    def _report_on(self, request: dict[str, str]) -> dict[str, Any]:
        """Load a file or run a pass. Return the module's `features`, and its `visit` number."""
        self._loads += "load" in request
        if "load" in request and self._loads % _LOADS_PER_PROCESS == 0:
            self.close()
        report = self._ask_child("compiler", request)
        return report | {"visit": 0 if "load" in request else self._visits[-1] + report["changed"]}

    def _ask_compiler(self, request: dict[str, str]) -> None:
        report = self._report_on(request)
        self._features = report["features"]
        count_index = AUTOPHASE.index("TotalInsts") if self._kind == "autophase" else 0
        self.count: int = self._features[count_index]
        self._visits.append(report["visit"])

    def _mask_info(self) -> dict[str, np.ndarray]:
        """Mask the actions already tried on this module, so that a greedy policy cannot loop."""
        *earlier, now = self._visits
        tried = {name for name, visit in zip(self._passes, earlier, strict=True) if visit == now}
        allowed = [len(tried) == len(self.actions) or name not in tried for name in self.actions]
        return {MASK_KEY: np.array(allowed, np.int8)}

    def _observe(self) -> np.ndarray:
        if self._kind == "instcount":
            return np.concatenate([self._features, self._history], dtype=np.float32)
        shares = np.minimum(np.divide(self._features, self.count or np.inf), 1)
        return np.concatenate([shares, self._history / STEPS], dtype=np.float32)

    def _final_info(self, crashed: bool) -> dict[str, Any]:
        return {
            "instruction_count_init": self._start_count,
            "instruction_count_oz": self._oz_count,
            "instruction_count_final": self.count,
            "instruction_count_reduction": max(self._oz_count, 1) / max(self.count, 1),
            "crashed": crashed,
            "passes": ",".join(self._passes),
        }


class PipelineOrdering(PassOrdering):
    """Llvm-v1: an action runs a short pipeline in the LLVM that also gives the -Oz baseline.

    The module is held here, as bitcode, so a state is cheap to save and load.
    """

    actions = PIPELINES

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._library, self._version = find_libllvm()
        super().__init__(*arguments, **keywords)
        self.task_sets["csmith/report"] = REPORT_TASKS
        self.module = b""
        self._run = lru_cache(_RESULTS_KEPT)(self._run_in_child)

    def save_state(self) -> bytes:
        state = [self._history.tolist(), *(getattr(self, name) for name in _STATE.split())]
        return bytes(msgpack.packb(state, unicode_errors="surrogatepass"))

    def load_state(self, state: bytes) -> None:
        self._history[:], *values = msgpack.unpackb(state, unicode_errors="surrogatepass")
        vars(self).update(zip(_STATE.split(), values, strict=True))

    def _report_on(self, request: dict[str, str]) -> dict[str, Any]:
        if "load" in request:
            self._run.cache_clear()
            report = self._run(Path(request["load"]).read_bytes(), "")
        else:
            report = self._run(self.module, pipeline_for(request["pass"], self._version))
        self.module = report.get("module", self.module)
        features = report.get("features") or self._features
        return {"features": features, "visit": hash(tuple(features))}

    def _run_in_child(self, bitcode: bytes, pipeline: str) -> dict[str, Any]:
        request = {"bitcode": bitcode, "pipeline": pipeline}
        return self._ask_child("libllvm", request, library=self._library)
