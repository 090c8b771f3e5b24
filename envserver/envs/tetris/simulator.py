"""A vectorised Tetris simulator, with the same spaces and rules as `TetrisPlacement`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollcast.envserver.envs.tetris import MAX_PIECES
from rollcast.envserver.envs.tetris.model import LINES, PIECE, TetrisModel, require_allowed
from rollcast.envserver.envs.tetris.pieces import CELLS, ROWS, SPAWN_X, TURNS
from rollcast.envserver.recovery.snapshots import pack, unpack

_COLOURS = np.array([(16, 18, 28), (96, 170, 250), (250, 190, 70)], np.uint8)
_CELL = np.pad(np.ones((7, 7), np.uint8), (0, 1))


class TetrisSimulator(VectorEnv):
    metadata = {
        "autoreset_mode": AutoresetMode.DISABLED,
        "render_modes": ["rgb_array"],
        "render_fps": 8,
    }

    def __init__(
        self,
        num_envs: int,
        max_episode_steps: int = MAX_PIECES,
        render_mode: str | None = None,
        points: bool = False,
        level: int = 0,
    ) -> None:
        self.num_envs = num_envs
        self._max_pieces = max_episode_steps
        self.render_mode = render_mode
        self._model = TetrisModel(points, level)
        self.search_model = self._model if points else None
        self.single_observation_space, self.single_action_space = self._model.spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.states = np.zeros((num_envs, LINES + 1), np.int64)
        self._placed = np.zeros(num_envs, np.int64)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        self.states[chosen] = self._model.start(int(np.count_nonzero(chosen)), self.np_random)
        self._placed[chosen] = 0
        self._observation = self._model.observe(self.states)
        return self._observation, self._info()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        actions = np.array(actions, np.int64)
        require_allowed(self._observation["action_mask"], actions)
        outcome = self._model.step(self.states, actions, self.np_random)
        self.states = outcome.states
        self._observation = outcome.observation
        self._placed += 1
        truncated = self._placed >= self._max_pieces
        return outcome.observation, outcome.reward, outcome.terminated, truncated, self._info()

    def save_state(self) -> bytes:
        return pack([self.states[:, :ROWS], *self.states[:, ROWS:].T, self._placed])

    def load_state(self, state: bytes) -> None:
        *parts, self._placed = unpack(state)
        self.states = np.column_stack(parts)
        self._observation = self._model.observe(self.states)

    def render(self) -> tuple[Any, ...]:
        cells = self._observation["board"].astype(np.uint8)
        rows, columns = CELLS[TURNS[self.states[:, PIECE], 0]].T
        cells[np.arange(self.num_envs), rows, SPAWN_X + columns] = 2
        return tuple(_COLOURS.take(np.kron(cells, _CELL), axis=0))

    def _info(self) -> dict[str, np.ndarray]:
        return {"number_of_lines": self.states[:, LINES].copy()}
