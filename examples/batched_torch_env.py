"""A batched torch simulator with rsl_rl's `VecEnv` contract: quadrotors that fly to a point.

rollcast train environment.id=examples/batched_torch_env.py:Hover environment.count=4096 \
  agent.unroll=24 agent.minibatch=24576 agent.epochs=5 agent.lr=1e-3 agent.activation=elu

To simulate on a GPU, add environment.kwargs.device=cuda.
"""

import torch

_STEP_S = 0.02
_GRAVITY = 9.81
_MOST_SPIN = 30.0  # the angular acceleration of a full action, in rad/s^2
_ARENA = 3.0


class Hover:
    """A batch of drones, each of which starts near the origin and is rewarded for staying close.

    An action is a thrust and three torques. No step reads a tensor's values, so none waits for a
    GPU: drones that have finished are reset by `where`, and not by indexing.
    """

    num_actions = 4

    def __init__(self, num_envs: int, device: str = "cpu", max_episode_length: int = 250) -> None:
        self.num_envs = num_envs
        self.device = torch.device(device)
        self.max_episode_length = max_episode_length
        self.cfg = {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._state = self._first_state()

    def get_observations(self) -> dict[str, torch.Tensor]:
        return {"policy": self._state}

    def step(self, actions: torch.Tensor) -> tuple[dict, torch.Tensor, torch.Tensor, dict]:
        actions = actions.clamp(-1, 1)
        position, velocity, up, spin, last_actions = self._state.split([3, 3, 3, 3, 4], dim=1)
        spin = spin + _STEP_S * (_MOST_SPIN * actions[:, 1:] - 5 * spin)
        up = up + _STEP_S * torch.linalg.cross(spin, up)
        up = up / up.norm(dim=1, keepdim=True)
        acceleration = _GRAVITY * (1 + actions[:, :1]) * up - 0.5 * velocity
        acceleration[:, 2] -= _GRAVITY
        velocity = velocity + _STEP_S * acceleration
        position = position + _STEP_S * velocity
        state = torch.cat([position, velocity, up, spin, actions], dim=1)

        distance = position.norm(dim=1)
        jerk = (actions - last_actions).square().sum(dim=1)
        rewards = _STEP_S * (10 / (1 + distance) - 0.1 * jerk)
        self.episode_length_buf += 1
        crashed = (distance > _ARENA) | (up[:, 2] < 0)
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~crashed
        dones = crashed | time_outs

        self._state = self._first_state().where(dones[:, None], state)
        self.episode_length_buf.masked_fill_(dones, 0)
        extras = {"time_outs": time_outs, "log": {"/distance": distance.mean()}}
        return self.get_observations(), rewards, dones, extras

    def _first_state(self) -> torch.Tensor:
        """Return drones that are level and at rest, up to a metre from the origin on each axis."""
        state = torch.zeros(self.num_envs, 16, device=self.device)
        state[:, :3] = 2 * torch.rand(self.num_envs, 3, device=self.device) - 1
        state[:, 8] = 1
        return state
