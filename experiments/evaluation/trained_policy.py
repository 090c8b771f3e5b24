"""A trained policy for use in other programs. It needs neither MPI, a GPU nor the simulator."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import MAX_SIMULATIONS, Agent, Context, NamedArrays, Policy
from rollcast.envserver.models.model import Simulator
from rollcast.envserver.models.simulators import Copies, open_simulator
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.evaluation.searching import searching_policy
from rollcast.proto.description import Description
from rollcast.proto.sets import RAISE_THE_LIMIT, SetError, padded_value
from rollcast.proto.spaces import Leaves, flatten, plain_space, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import import_also_from
from rollcast.runtime.ownership import library_call
from rollcast.runtime.seeding import stream

if TYPE_CHECKING:
    import torch

    from rollcast.agents.common.batch import Networks


class TrainedPolicy:
    """A trained policy, as `load_policy` returns it. `predict` is that of Stable-Baselines3."""

    def __init__(
        self,
        agent: Agent,
        policy: Policy,
        read_state: Callable[[], NamedArrays],
        seed: int,
        code_folders: list[str],
        recipe: Callable[[], Recipe] | None = None,
    ) -> None:
        """Wrap an agent's policy. `read_state` returns the learner's state, only when needed.

        `code_folders` hold the run's own agent or network, which may import as it acts.
        """
        description = agent.description
        self._indexes = list(range(len(description.observation_leaves)))
        """The indexes of the observation's leaves that the policy takes."""
        if isinstance(agent, NeuralAgent):
            description = agent.policy_features.description
            self._indexes = agent.policy_leaves
        self._agent = agent
        self._recipe = recipe
        self._seed = seed
        self._read_state = read_state
        self._code_folders = code_folders
        self._policy = policy
        self._description = description
        self._rng = stream(seed, "predict")
        self.observation_space = plain_space(description.stacked_space)
        self.action_space = description.action_space

    def predict(
        self,
        observation: Any,
        state: NamedArrays | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, NamedArrays | None]:
        """Return the action for one observation or a batch, and the `state` to pass next time."""
        leaves, single = _leaves(self._description, observation, action_masks)
        rows = len(leaves[0])
        given = dict(zip(self._indexes, leaves, strict=True))
        whole = self._agent.description
        leaves = tuple(
            given[n] if n in given else np.zeros((rows, whole.stack, *x.shape), x.dtype)
            for n, x in enumerate(whole.observation_leaves)
        )
        starts = np.broadcast_to(state is None if episode_start is None else episode_start, rows)
        rng = None if deterministic else self._rng
        age = np.where(starts, 0, 1)
        context = Context(rng, age, np.ones(rows), dict(state or {}))
        with self._own_code():
            action, _ = self._policy.act(leaves, context)
        parts = (leaf[0] if single else leaf for leaf in action)
        return unflatten(self.action_space, parts), context.memory or None

    def search(
        self,
        observation: Any,
        simulations: int = 64,
        *,
        env: Any = None,
        seed: int | None = None,
        actions: Sequence[int] = (),
        action_masks: Any = None,
    ) -> Any:
        """Return the action that a tree search finds for one observation.

        An environment that has a `search_model` needs no more, and takes a batch too. Any other is
        copied from `env`, or played again from the `seed` of its reset with the `actions` since.
        """
        if not 0 <= simulations <= MAX_SIMULATIONS:
            raise RollcastError(f"A search takes from 0 to {MAX_SIMULATIONS:,} simulations.")
        leaves, single = _leaves(self._agent.description, observation, action_masks)
        rows = len(leaves[0])
        with self._own_code():
            policy, simulator = self._searcher
            if isinstance(simulator, Copies):
                if rows > 1:
                    raise RollcastError("A search copies one environment. Give one observation.")
                simulator.follow_env(env, seed, actions)
            context = Context(None, np.ones(rows), np.ones(rows), {}, simulator, np.arange(rows))
            (action,), _ = policy.with_simulations(simulations).act(leaves, context)
        return action[0] if single else action

    @cached_property
    def _searcher(self) -> tuple[Any, Simulator]:
        if not self._recipe:
            raise RollcastError("Only a policy from load_policy can search.")
        policy = searching_policy(self._agent, self._read_state(), 0, self._seed)
        options = StepOptions(max_set_size=self._agent.description.max_set_size)
        simulator = open_simulator(self._recipe(), options)[0]
        weakref.finalize(self, simulator.close)
        return policy, simulator

    @cached_property
    def module(self) -> "torch.nn.Module":
        """A torch module from a batch of raw observations to actions, or to their distribution."""
        from rollcast.agents.training.trained import trained_policy_module  # it loads torch

        with self._own_code():
            return trained_policy_module(self._neural_agent(), self.networks, self._read_state())

    @cached_property
    def networks(self) -> "Networks":
        """The agent's torch modules by name, in evaluation mode. `module` shares them."""
        from rollcast.agents.training.trained import trained_networks

        with self._own_code():
            return trained_networks(self._neural_agent(), self._read_state())

    def values(
        self, observation: Any, state: NamedArrays | None = None, action_masks: Any = None
    ) -> np.ndarray:
        """Return the value of one observation or of a batch. DQN and Ape-X give each action's."""
        agent = self._neural_agent()
        has_critic = bool(set(self.networks) - set(agent.acts_with))
        return self._compute(agent.values, observation, state, action_masks, has_critic)

    def action_probabilities(
        self, observation: Any, state: NamedArrays | None = None, action_masks: Any = None
    ) -> np.ndarray:
        """Return the probability of each discrete action or bit, for one observation or a batch."""
        from rollcast.agents.training.trained import action_probabilities

        compute = partial(action_probabilities, self._neural_agent())
        return self._compute(compute, observation, state, action_masks, False)

    def _compute(
        self, function: Callable[..., Any], observation: Any, state: Any, masks: Any, whole: bool
    ) -> np.ndarray:
        from rollcast.agents.training.trained import call_on_leaves

        description = self._agent.description if whole else self._description
        leaves, single = _leaves(description, observation, masks)
        with self._own_code():
            memory = (state or {}).get("state")
            result = call_on_leaves(self.module, self.networks, function, leaves, memory, whole)
        return result[0] if single else result

    def _neural_agent(self) -> NeuralAgent:
        if not isinstance(self._agent, NeuralAgent):
            raise RollcastError(
                f"{type(self._agent).__name__} is not defined in torch, so its policy has only "
                "`predict`."
            )
        return self._agent

    @contextmanager
    def _own_code(self) -> Iterator[None]:
        with library_call() if self._code_folders else nullcontext():
            for folder in self._code_folders:
                import_also_from(folder)
            yield


def _leaves(description: Description, observation: Any, masks: Any) -> tuple[Leaves, bool]:
    """Return the observation's leaves as [N, stack, ...], and whether it was unbatched."""
    stack = description.stack
    if description.sets:
        observation = _padded(description, observation)
    try:
        given = list(map(np.asarray, flatten(description.observation_space, observation)))
    except (LookupError, TypeError, ValueError):
        found = f"the keys {list(observation)}" if isinstance(observation, dict) else None
        raise _shape_error(description, found or "something else") from None
    spaces = description.observation_leaves[: len(given)]
    shapes = [(stack,) * (stack > 1) + space.shape for space in spaces]
    rows = given[0].shape[: max(0, given[0].ndim - len(shapes[0]))]
    if len(rows) > 1 or [x.shape for x in given] != [rows + shape for shape in shapes]:
        raise _shape_error(description, f"the shapes {[x.shape for x in given]}")
    leaves = [
        x.astype(s.dtype).reshape(-1, stack, *s.shape) for x, s in zip(given, spaces, strict=True)
    ]
    if description.masked:
        if masks is None:
            raise RollcastError('This policy needs action_masks=info["action_mask"].')
        latest = np.reshape(
            np.hstack(masks) if isinstance(masks, tuple) else masks, (len(leaves[0]), 1, -1)
        )
        leaves.append(np.repeat(latest != 0, stack, axis=1).astype(np.int8))
    return tuple(leaves), not rows


def _padded(description: Description, observation: Any) -> Any:
    """Pad the sets of one observation or, if that fails, of a batch. Only their shapes differ."""
    for is_batch in (False, True):
        try:
            return padded_value(description.observation_space, observation, is_batch)
        except (SetError, TypeError) as error:
            if RAISE_THE_LIMIT in str(error):
                raise RollcastError(f"The policy was given {error}") from None
    raise _shape_error(description, f"{observation!r:.200}")


def _shape_error(description: Description, found: str) -> RollcastError:
    return RollcastError(
        f"The policy takes {description.stacked_space}, or a batch, and was given {found}. "
        "Give the environment the wrappers that it had in training."
    )
