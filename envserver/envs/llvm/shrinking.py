"""Shrinks one program with a trained policy, and writes its passes as a script."""

from typing import Any, NamedTuple

from rollcast.envserver.envs.llvm.ordering import PipelineOrdering
from rollcast.envserver.envs.llvm.passes import OPTIONS, pipeline_for
from rollcast.envserver.envs.llvm.programs import find_libllvm
from rollcast.proto.spaces import MASK_KEY


class Shrunk(NamedTuple):
    instructions: int
    bitcode: bytes
    actions: list[str]


def shrink(
    env: PipelineOrdering, task: str, policy: Any, simulations: int
) -> tuple[Shrunk, dict[str, Any]]:
    """Play one episode, and return the smallest module seen and the last `info`."""
    observation, info = env.reset(options={"task": task})
    smallest = now = Shrunk(env.count, env.module, [])
    state = None
    while (mask := info.get(MASK_KEY)) is not None:
        if simulations:
            action = policy.search(observation, simulations, env=env, action_masks=mask)
        else:
            action, state = policy.predict(observation, state, None, True, mask)
        observation, *_, info = env.step(action)
        if env.module != now.bitcode:
            now = Shrunk(env.count, env.module, [*now.actions, env.actions[action]])
        if now.instructions < smallest.instructions:
            smallest = now
    return smallest, info


def as_script(actions: list[str]) -> str:
    """Return a shell script that takes the same steps with `opt`."""
    version = find_libllvm()[1]
    options = " ".join(["-discard-value-names", "-preserve-bc-uselistorder=false", *OPTIONS])
    pipelines = ["verify", *(pipeline_for(action, version) for action in actions)]
    return (
        f"# For LLVM {version}. Run it as: sh THIS_FILE < before.bc > after.bc\n"
        f'run() {{ opt {options} -passes="$1"; }}\n'
        + " |\n".join(f"run '{pipeline}'" for pipeline in pipelines)
        + "\n"
    )
