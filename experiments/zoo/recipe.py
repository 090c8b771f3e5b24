"""Turns one entry of a Zoo file into settings, and lists what it cannot carry over."""

import math
from collections.abc import Collection
from typing import Any, get_args

from gymnasium.envs.registration import EnvSpec

from rollcast.agents.common.settings import Activation
from rollcast.experiments.config.overrides import Settings, escaped
from rollcast.experiments.zoo.expressions import read_mapping
from rollcast.experiments.zoo.names import DEFAULTS, RECURRENT_DEFAULTS, RENAMED
from rollcast.runtime.errors import RollcastError

_POLICIES = {
    f"{kind}{memory}Policy" for kind in ("Mlp", "Cnn", "MultiInput") for memory in ("", "Lstm")
}
_AS_ROLLCAST_DOES = {
    "use_sde": False,
    "clip_range_vf": None,
    "optimize_memory_usage": False,
    "exploration_initial_eps": 1.0,
    "target_update_interval": 1,
    "ortho_init": True,
    "normalize_images": True,
    "target_entropy": "auto",
    "copy_info_dict": True,
    "online_sampling": True,
    "verbose": 0,
}
_HIDDEN = dict.fromkeys(("ppo", "a2c", "dqn"), (64, 64)) | dict.fromkeys(
    ("ddpg", "td3"), (400, 300)
)
_NOISES = {"normal": "gaussian", "ornstein-uhlenbeck": "ou"}
_OU_DECAY = 0.15 * 0.01
_OU_STATIONARY_STD = math.sqrt(0.01 / (1 - (1 - _OU_DECAY) ** 2))
"""The stationary deviation of Stable-Baselines3's OU noise, at sigma 1, theta 0.15 and dt 0.01."""
_ZOO_PACKAGES = "rl_zoo", "utils.", "stable_baselines3.", "sb3_contrib.", "gym."


class Translation:
    """Translates a Zoo entry into `settings`, with a line in `left_out` for each thing it drops.

    `differences` has a line for each way in which Rollcast's algorithm differs, whatever the entry
    says. `game` is the environment, if that is an Atari game.
    """

    def __init__(
        self,
        agent: str,
        fields: Collection[str],
        entry: dict[str, Any],
        game: EnvSpec | None,
        typed: Settings,
    ) -> None:
        self._agent = agent
        self._fields = fields
        self._game = game
        self._typed = typed
        self._has_replay = "buffer_size" in fields
        self._given = entry
        has_memory = "Lstm" in str(entry.get("policy")) and "recurrent" in fields
        defaults = DEFAULTS[agent] | (RECURRENT_DEFAULTS if has_memory else {})
        self._entry = {"n_envs": 1} | defaults | entry
        self.settings: Settings = {}
        self.left_out: list[str] = []
        self.differences: list[str] = []
        self._start_plain()
        self._policy()
        self._normalize(self._entry.pop("normalize", False))
        self._depth = int(_number("frame_stack", self._entry.pop("frame_stack", 1)))
        self._wrappers()
        self._schedule("learning_rate", "lr")
        self._schedule("clip_range", "clip")
        if self._has_replay:
            self._replay()
        else:
            self._rounds()
        for name, value in self._entry.items():
            self._carry(name, value)
        self._note_differences()

    def _set(self, **values: Any) -> None:
        self.settings |= {f"agent.{key}": x for key, x in values.items() if key in self._fields}

    def _leave(self, name: str, value: Any) -> None:
        self.left_out.append(f"{name}={value!s:.80}")

    def _carry(self, name: str, value: Any) -> None:
        key = RENAMED.get(name, f"agent.{name}")
        section, _, field = key.partition(".")
        usual = _AS_ROLLCAST_DOES | {"n_critics": 1 if self._agent == "ddpg" else 2}
        is_usual = name in usual and usual[name] == value
        if is_usual and (field not in self._fields or value == "auto"):
            return
        if section != "agent" or field in self._fields:
            self.settings[key] = escaped(read_mapping(name, value) if field == "kwargs" else value)
        elif name not in DEFAULTS[self._agent] or name in self._given:
            self._leave(name, value)

    def _start_plain(self) -> None:
        """Turn off what Rollcast's own presets and defaults might add to the recipe."""
        self._set(double=False, dueling=False, prioritized=False, hindsight=None, noise_std=0.0)
        self._set(center_images=False, rescale_observations=False, initial_std=1.0, target_kl=None)
        self._set(entropy_coef_schedule="constant", recurrent=None, bias=True, target_entropy=None)
        self._set(activation="relu" if self._has_replay else "tanh", random_warmup=True)
        self._set(recurrent_size=64, policy_keys=[], critic_keys=[], critic_warmup_steps=0)
        self._set(huber_delta=1.0, noise="gaussian", noise_decay=_OU_DECAY)
        self._set(optimizer_epsilon=1e-8 if self._has_replay else 1e-5)
        uses_rmsprop = self._entry.pop("use_rms_prop", self._agent == "a2c")
        self._set(optimizer="rmsprop" if uses_rmsprop else "adam")
        self.settings |= {"training.target_return": None, "agent.schedule_steps": None}

    def _note_differences(self) -> None:
        notes = {
            "acting is one round behind learning (layout.lag=0 waits)": (
                "layout.lag" not in self._typed
            ),
            "advantages are standardised by round, not by minibatch": self._agent == "ppo",
            "the policy and the value share one LSTM": self.settings.get("agent.recurrent"),
            "initial weights are orthogonal": self._has_replay,
            "the actor has no batch normalisation, and Adam has its usual decay rates": (
                self._agent == "crossq"
            ),
            "a stack is padded with the first frame, not with zeros": self._depth > 1,
        }
        self.differences += [note for note, applies in notes.items() if applies]

    def _policy(self) -> None:
        policy = str(self._entry.pop("policy", "MlpPolicy"))
        if policy not in _POLICIES or ("Lstm" in policy and "recurrent" not in self._fields):
            self._leave("policy", policy)
        elif "Lstm" in policy:
            self._set(recurrent="lstm", recurrent_size=256)
        self._set(hidden=None, critic_hidden=[1024, 1024])
        if not policy.startswith("Cnn"):
            self._set(hidden=list(_HIDDEN.get(self._agent, (256, 256))), small_cnn=False)
        keywords = read_mapping("policy_kwargs", self._entry.pop("policy_kwargs", None) or {})
        for name, value in keywords.items():
            activation = str(value).rpartition(".")[2].lower()
            if name == "net_arch":
                self._layers(value)
            elif name == "activation_fn" and activation in get_args(Activation):
                self._set(activation=activation)
            elif name == "log_std_init" and "initial_std" in self._fields and not self._uses_sde:
                self._set(initial_std=math.exp(min(_number(name, value), 100)))
            elif name in RENAMED or name in _AS_ROLLCAST_DOES:
                self._carry(name, value)
            else:
                self._leave(name, value)

    @property
    def _uses_sde(self) -> bool:
        """Whether the entry uses gSDE, whose `log_std_init` says nothing of a plain Gaussian."""
        return bool(self._given.get("use_sde"))

    def _layers(self, layers: Any) -> None:
        shared = []
        if isinstance(layers, list) and layers and isinstance(layers[-1], dict):
            *shared, layers = layers
        if not isinstance(layers, dict):
            self._set(hidden=layers, critic_hidden=layers)
            return
        acting = layers.get("pi", [])
        critic = layers.get("vf", layers.get("qf", []))
        self._set(hidden=[*shared, *acting] if isinstance(acting, list) else acting)
        if "critic_hidden" in self._fields:
            self._set(critic_hidden=critic)
        elif critic != acting:
            self._leave("the critic's own net_arch", critic)
        if shared:
            self._leave("the sharing of layers in net_arch", shared)

    def _normalize(self, value: Any) -> None:
        options = {} if isinstance(value, bool | None) else read_mapping("normalize", value)
        is_on = value not in (False, None)
        has_images = self._game or str(self._given.get("policy")).startswith("Cnn")
        for name, option in ({"norm_obs": is_on, "norm_reward": is_on} | options).items():
            if name == "norm_obs" and option and has_images:
                self.left_out.append("norm_obs, since images are only scaled")
                self._carry(name, False)
            elif name in ("norm_obs", "norm_reward"):
                self._carry(name, option)
            else:
                self._leave(f"normalize's {name}", option)

    def _wrappers(self) -> None:
        wrappers = []
        is_preprocessed = False
        listed = self._entry.pop("env_wrapper", None) or []
        for item in listed if isinstance(listed, list) else [listed]:
            pairs = item.items() if isinstance(item, dict) else [(item, None)]
            for name, keywords in pairs:
                name = str(name).replace("gym_minigrid.", "minigrid.")  # the package's old name
                if self._game and name.endswith(".AtariWrapper"):
                    is_preprocessed = True
                    if keywords:
                        self._leave("AtariWrapper's arguments", keywords)
                    continue
                if name.startswith(_ZOO_PACKAGES):
                    self._leave("env_wrapper", name)
                    continue
                arguments = read_mapping(f"{name}'s arguments", keywords or {}).items()
                wrappers.append(f"{name}({', '.join(f'{key}={x!r}' for key, x in arguments)})")
        if self._game:
            self._atari(self._game, is_preprocessed)
        elif self._depth > 1:
            wrappers.append(f"FrameStackObservation({self._depth})")
        if wrappers:
            self.settings["environment.wrappers"] = escaped(wrappers)

    def _atari(self, game: EnvSpec, is_preprocessed: bool) -> None:
        """Translate an Atari entry. In the Zoo, the game's frame skip multiplies the wrapper's."""
        kwargs = read_mapping("env_kwargs", self._entry.pop("env_kwargs", None) or {})
        skip = kwargs.pop("frameskip", game.kwargs.get("frameskip"))
        if self._depth != 4:
            self.settings["environment.kwargs.stack"] = self._depth
        if kwargs:
            self.settings["environment.kwargs"] = escaped(kwargs)
        if not is_preprocessed:
            self.left_out.append("the raw screen, since Atari games are preprocessed")
        elif skip != 1:
            self.left_out.append(
                f"frameskip={skip} on top of AtariWrapper's, so a step is 4 frames"
            )

    def _schedule(self, name: str, key: str) -> None:
        if key in self._fields:
            value = str(self._entry.pop(name))
            schedule = "linear" if value.startswith("lin_") else "constant"
            self._set(
                **{key: _number(name, value.removeprefix("lin_")), f"{key}_schedule": schedule}
            )

    def _rounds(self) -> None:
        """Work out the minibatch, which Stable-Baselines3 cuts to the round. A2C's is all of it."""
        entry = self._entry
        for name in ("n_envs", "n_steps"):
            if type(typed := self._typed.get(RENAMED[name])) is int and typed > 0:
                entry[name] = typed
        unroll = int(_number("n_steps", entry["n_steps"], least=1))
        size = _number("n_envs", entry["n_envs"]) * unroll
        minibatch = int(min(size, _number("batch_size", entry.get("batch_size", size))))
        if self.settings.get("agent.recurrent") and minibatch % unroll:
            self.left_out.append(f"batch_size={minibatch}, which is raised to whole sequences")
            minibatch += -minibatch % unroll
        entry["batch_size"] = minibatch
        entry.setdefault("n_epochs", 1)
        if entry.get("normalize_advantage") == (self._agent == "ppo"):
            del entry["normalize_advantage"]

    def _replay(self) -> None:
        entry = self._entry
        every = entry.pop("train_freq")
        updates = _number("gradient_steps", entry.pop("gradient_steps"), least=-1)
        if isinstance(every, list) and every[1:] == ["step"]:
            every = every[0]
        elif isinstance(every, list):
            self._leave("train_freq", every)
            if updates > 0 and "gradient_steps" in self._given:
                self._leave("gradient_steps", f"{updates:g}")
            every = 1
            updates = -1
        steps = _number("train_freq", every, least=1) * _number("n_envs", entry["n_envs"], least=1)
        rate = 1.0 if updates < 0 else updates / steps
        self._set(unroll=every, updates_per_step=rate, n_step=entry.pop("n_steps"))
        if "target_every" in self._fields:
            interval = _number("target_update_interval", entry.pop("target_update_interval"))
            # Stable-Baselines3 copies only between bursts of updates.
            self._set(target_every=max(1, round(max(interval, steps) * rate)))
        if "temperature" in self._fields:
            text = str(entry.pop("ent_coef"))
            first = _number("ent_coef", text.removeprefix("auto").removeprefix("_") or 1)
            self._set(temperature=first, learn_temperature=text.startswith("auto"))
        self._noise()
        if str(entry.get("replay_buffer_class")).endswith("HerReplayBuffer"):
            del entry["replay_buffer_class"]
            self._set(hindsight="future", hindsight_goals=4)
            entry |= read_mapping("replay_buffer_kwargs", entry.pop("replay_buffer_kwargs", {}))

    def _noise(self) -> None:
        kinds = (
            ours for name, ours in _NOISES.items() if name in str(self._entry.get("noise_type"))
        )
        if not ("noise" in self._fields and (kind := next(kinds, None))):
            if "noise_std" in self._entry:
                self._leave("noise_std", self._entry.pop("noise_std"))
            return
        del self._entry["noise_type"]
        std = _number("noise_std", self._entry.pop("noise_std", 0.1))
        self._set(noise=kind, noise_std=std)
        if kind == "ou":
            self._set(noise_std=std * _OU_STATIONARY_STD, noise_start="zero")


def _number(name: str, value: Any, least: float = -math.inf) -> float:
    try:
        if least <= (number := float(value)) < math.inf:
            return number
    except (TypeError, ValueError):
        pass
    raise RollcastError(f"{name} is {value!r:.80}, which is no number that it can be. Correct it.")
