"""Works out a kernel's ports, and the memory that each is wired to."""

from dataclasses import dataclass
from typing import Literal, Self

from rollcast.accel.fpga.manifest import Argument, Layer, Manifest, tensor_names
from rollcast.accel.fpga.specs import AlgoSpec, DeviceSpec
from rollcast.runtime.errors import RollcastError

MAX_BATCH = 1024
"""The limit on a batch, since the kernel has a multiplier for each of its environments."""

TEMPLATES = {
    "cartpole": (4, [[Layer(units=64, activation="tanh"), Layer(units=2)]]),
    "pong": (6400, [[Layer(units=200, activation="relu", bias=False), Layer(units=1, bias=False)]]),
}


@dataclass(frozen=True)
class Design:
    """Everything that decides the text of a generated project."""

    device: DeviceSpec
    algo: AlgoSpec
    manifest: Manifest
    target: Literal["sw_emu", "hw_emu", "hw"] = "hw_emu"
    replay: bool = False
    profile: bool = False

    @classmethod
    def for_policy(
        cls, device: DeviceSpec, algo: AlgoSpec, inputs: int, heads: list[list[Layer]]
    ) -> Self:
        """Design the kernel for a dense policy. Each layer's weight and bias share one argument."""
        if algo.envs > MAX_BATCH:
            raise RollcastError(
                f"N is {algo.envs}, and a kernel's batch is at most {MAX_BATCH}. Lower N."
            )
        tensors = [
            tensor_names(number, index, layer.bias)
            for number, head in enumerate(heads)
            for index, layer in enumerate(head)
        ]
        arguments = [
            Argument(name="In", holds=["observations"], layout="feature,env"),
            Argument(name="Out", holds=["outputs"], layout="feature,env"),
            *(Argument(name=f"W{n}", holds=x, layout="input,unit") for n, x in enumerate(tensors)),
        ]
        manifest = Manifest(batch=algo.envs, inputs=inputs, heads=heads, arguments=arguments)
        return cls(device, algo, manifest)

    @property
    def observation_kb(self) -> float:
        return self.manifest.inputs * max(self.algo.envs, self.algo.minibatch) * 4 / 1024

    @property
    def uses_plram(self) -> bool:
        return self.device.plram_kb > self.observation_kb

    def bank(self, number: int) -> str:
        """Name a bank of HBM, or of DDR if there is no HBM. Too high a number gives the last."""
        kind = "HBM" if self.device.hbm else "DDR"
        banks = self.device.hbm or self.device.ddr
        return f"{kind}[{min(number, banks - 1)}]"

    @property
    def wiring(self) -> dict[str, str]:
        """The memory bank of each of the kernel's ports."""
        banks = {argument.name: self.bank(0) for argument in self.manifest.arguments}
        if self.uses_plram:
            banks["In"] = "PLRAM[0]"
        return banks
