"""Every key, flag and Python name that the manual lists. These are promised: add, never remove."""

import json
import os
import re
import shlex

import gymnasium as gym
import numpy as np
import pytest
from configs import make_config
from gymnasium.vector import AutoresetMode, VectorEnv
from processes import ROOT

from rollcast.agents import Agent, AgentConfig, Context, Learner, Policy, Rank, Rollout
from rollcast.agents.bases.registry import built_in_agents
from rollcast.cli.options import read_options
from rollcast.envserver import RemoteEnv, RemoteVectorEnv
from rollcast.experiments import RollcastError, load_policy, train
from rollcast.experiments.config.overrides import flatten, parse

MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])

EPISODES = "episodes=3 tasks=[a] episodes_per_task=2 max_tasks=2 stochastic=true"
KEYS = {
    "": "seed=3 num_replicas=2 trace=true outputs=out experiment=mine run_dir=here resume=auto "
    "init_from=there algo_spec=null callbacks=[mine:Harder] trackers=[wandb,mlflow]",
    "environment.": "id=Acrobot-v1 kwargs={a:1} wrappers=[ClipAction] max_episode_steps=9 "
    "vectorize=scalar isolate=true state=true python=python3 servers=[tcp://127.0.0.1:5555] "
    "count=6 group_size=3 max_group_size=5 connect_timeout_s=2 step_timeout_s=4 max_restarts=1 "
    "recovery_steps=5 keep_normalizers=true fully_observed=true",
    "layout.": "ranks=2 actors=3 workers=4 threads=5 lag=0 bind=127.0.0.1:5600 envs=inline "
    "inference=cuda:1 learning=opencl replay=cpu mapping=auto bitstream=/top.bin acts_at=server "
    "rollouts=host",
    "training.": "steps=7 episodes=8 seconds=9 target_return=10 tasks=[a] stretch_schedules=true",
    "training.validation.": f"{EPISODES} every_steps=5 servers=[127.0.0.1:5556]",
    "testing.": f"{EPISODES} after_training=true search=8",
    "checkpoint.": "every_s=1 keep=2 replay=false",
    "executor.": "type=slurm nodes=2 cpus=3 gpus=1 mem=32G time=1:00:00 partition=p account=a "
    "qos=q setup=[true_] extra={constraint:avx512} block=true",
}

EVERY_AGENT = (
    "unroll=3 minibatch=12 lr=0.5 lr_schedule=linear schedule_steps=9 optimizer=rmsprop "
    "max_grad_norm=3 gamma=0.5 hidden=[3] activation=relu bias=false rescale_observations=true "
    "network=mine:Net network_kwargs={a:1} fused=false optimizer_epsilon=0.5 "
    "save_frozen=true policy_keys=[a] critic_keys=[a] "
    "cnn=impala small_cnn=true teams={red:[a]} self_play.pool=2 self_play.every_steps=3 "
    "max_set_size=3 points_at=a set_width=3 set_layers=3 "
    "layer_norm=true weight_decay=0.5 network_lr={value:0.5} "
    "self_play.against_past=1 frozen={red:{run:/run,checkpoint:best,team:b,agent:{}}}"
)
STOCHASTIC = (
    f"{EVERY_AGENT} entropy_coef=0.5 entropy_coef_schedule=[[0,1],[9,0]] "
    "normalize_observations=true center_images=true initial_std=0.5 info_keys=[cost]"
)
CORE = "recurrent_size=3 attention_window=3 attention_layers=2"
ACTOR_CRITIC = f"{STOCHASTIC} epochs=3 value_coef=2 normalize_rewards=true recurrent=gru {CORE}"
REPLAY = (
    f"{EVERY_AGENT} updates_per_step=2 warmup_steps=3 buffer_size=999 n_step=2 prioritized=true "
    "priority_alpha=0.5 priority_beta=0.5 fanout=4 normalize_observations=true "
    "normalize_rewards=true random_warmup=false hindsight=final hindsight_goals=2 info_keys=[cost]"
    f" recurrent=null {CORE} sequence_length=3 burn_in=2"
)
Q_LEARNING = f"{REPLAY} target_every=3 huber_delta=2 double=true dueling=true"
CONTINUOUS = f"{REPLAY} tau=0.5 noise=ou noise_std=0.5 noise_decay=0.5 critic_warmup_steps=5"
CONTINUOUS += " noise_start=zero"
SOFT = f"{CONTINUOUS} temperature=0.5 learn_temperature=false target_entropy=-3"
EPSILON = "final_epsilon=0.5 exploration_fraction=0.5"
OFFLINE = (
    f"{EVERY_AGENT} dataset=lab/demos-v0 updates_per_step=2 normalize_observations=false "
    "held_out=0.5 rescale_actions=true table.observation=[a] table.action=[b] table.reward=c "
    "table.time=d table.episode=e table.terminated=f table.truncated=g table.bounds=[[1,2]] "
    "table.fill=true table.decimal=comma"
)
AGENT_KEYS = {
    "ppo": f"{ACTOR_CRITIC} gae_lambda=0.5 clip=0.5 clip_schedule=linear target_kl=0.5",
    "a2c": f"{ACTOR_CRITIC} gae_lambda=0.5",
    "impala": f"{ACTOR_CRITIC} max_rho=2 max_c=2 max_lag=2",
    "reinforce": f"{STOCHASTIC} episodes_per_update=3 reward_ends_return=true".replace(
        "minibatch=12", "minibatch=null"
    ),
    "dqn": f"{Q_LEARNING} {EPSILON}",
    "rainbow": f"{Q_LEARNING} {EPSILON} distributional=false atoms=3 min_return=1 max_return=2 "
    "noisy=false initial_noise=2",
    "pqn": f"{ACTOR_CRITIC} {EPSILON} q_lambda=0.5 entropy_coef=0 recurrent=null",
    "bc": OFFLINE,
    "iql": f"{OFFLINE} normalize_rewards=false tau=0.5 expectile=0.5 advantage_weight=2",
    "apex": f"{Q_LEARNING} epsilon=0.5 epsilon_spread=2 max_lag=2",
    "alphazero": f"{ACTOR_CRITIC} simulations=4 gae_lambda=0.5 search_value_share=0.25 "
    "prior_temperature=1.5 random_share=0.5 random_opening=4",
    "distill": f"{ACTOR_CRITIC} teacher=/run teacher_checkpoint=best teacher_key=state",
    "ddpg": CONTINUOUS,
    "td3": f"{CONTINUOUS} policy_delay=3 target_noise=0.5 target_noise_clip=2",
    "td7": f"{CONTINUOUS} recurrent=null policy_delay=3 target_every=3 embedding_size=3 "
    "critic_activation=gelu target_noise=0.5 target_noise_clip=2 assessment_episodes=3 "
    "quick_assessment_updates=3",
    "sac": SOFT,
    "tqc": f"{SOFT} critics=3 quantiles=4 dropped_quantiles=1",
    "crossq": f"{SOFT} critic_hidden=[3] policy_delay=2 renorm_warmup_updates=3",
}

PRESETS = {
    "environment": "cartpole acrobot lunarlander pendulum mountaincar-continuous inverted-pendulum "
    "atari pong llvm tetris tetris-placement tetris-sim mujoco hopper halfcheetah walker2d ant "
    "cartpole-swingup go1 go1-quick popgym pendulum-no-velocity tetris-points tetris-points-sim "
    "tetris-crop tetris-crop-sim "
    "fetch-reach minigrid minatar spread speaker-listener tictactoe connect-four",
    "executor": "local debug slurm noop",
    "training": "csmith llvm-stress folder",
    "testing": "csmith llvm-stress folder all",
}

JOB = "--config-path RUN --config-dir DIR --from-zoo ppo.yml --insecure seed=1"
ENV = (
    "ENV --isolate --kwarg a=1 --wrapper W --max-episode-steps 5 --vectorize scalar --state "
    "--insecure"
)
COMMANDS = [
    f"train -m --multirun --resume RUN --trace {JOB}",
    f"tune --resume SEARCH {JOB}",
    f"learner --resume RUN --trace {JOB}",
    "test RUN seed=1 --checkpoint last --stochastic --no-cache --config-dir DIR --episodes 2 "
    "--video play.mp4 --record demos --against RUN --against-checkpoint best --search 8 --insecure",
    "info DIR --steps 5 --format latex --plot curves.png",
    "info DIR --iqm --scales scales.csv --format csv --seconds",
    "export RUN policy.onnx agent.network=a:B --checkpoint best --team red",
    "optimize RUN a.c environment.kwargs.clang_flags=-Iinc --out a.ll --search 8 --checkpoint last",
    "profile RUN --json",
    "compose --out FILE --json --latencies PT.csv --links BW.csv --fpga spec.json "
    f"--train-batch 2 --insert-batch 2 --round-trip-ms 20 --mbit 100 --nodes 8,1000 {JOB}",
    f"check {ENV} --timeout 5",
    "viewer RUN --port 8000 --envs 4 --fps 10 --record grid.mp4 --seconds 2 --insecure",
    f"envserver {ENV} --envs 2 --workers 2 --bind *:5555 --worker-ports 5556-5587 --dialect cpprl",
    "envserver ENV --remove-normalizers",
    "actor RUN --import mine.py --connect-timeout 5 --inference cpu --bitstream top.bin --insecure",
    "keygen",
    "devices",
    "fpga generate device.in algo.in pong --out DIR --run RUN --replay --target hw --profile "
    "--force",
    "fpga emulate DIR --device opencl:0",
]
PROGRAMS = "rollcast", "envserver", "learner", "actor", "viewer"


def settings_of(prefix, text):
    return parse([prefix + override for override in text.split()])


def dumped(config):
    return flatten(json.loads(config.model_dump_json()))


@pytest.mark.parametrize("section", KEYS)
def test_each_key_reaches_the_configuration(section):
    settings = settings_of(section, KEYS[section])
    assert settings.items() <= dumped(make_config(settings)).items()


@pytest.mark.parametrize("agent", AGENT_KEYS)
def test_each_key_of_an_agent_reaches_the_configuration(agent):
    settings = settings_of("agent.", AGENT_KEYS[agent]) | {"agent.name": agent}
    config = dumped(make_config(settings))
    assert settings == {key: value for key, value in config.items() if key.startswith("agent.")}


def test_no_key_is_missing_from_these_lists_or_from_the_manual():
    listed = {key for section, text in KEYS.items() for key in settings_of(section, text)}
    assert listed == {key for key in dumped(make_config({})) if not key.startswith("agent.")}
    assert AGENT_KEYS.keys() == built_in_agents().keys()
    listed.update(*(settings_of("", text) for text in AGENT_KEYS.values()))
    listed.remove("executor.type")  # the manual gives it as `executor=`
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", MANUAL))))
    assert not {key for key in listed if key.rpartition(".")[2] not in words}


@pytest.mark.parametrize("section", PRESETS)
def test_each_preset_is_there_and_differs_from_the_others(section):
    names = PRESETS[section].split()
    assert len({make_config({section: name}).model_dump_json() for name in names}) == len(names)


@pytest.mark.parametrize("line", COMMANDS)
def test_each_flag_is_taken(line):
    command, *words = line.split()
    values = vars(read_options(command, command, words))
    for flag in re.findall(r"--([\w-]+)", line):
        value = values["imports" if flag == "import" else flag.replace("-", "_")]
        assert value is not None and value is not False and value != [], flag


def test_the_manuals_commands_parse_and_use_only_these_flags():
    blocks = "\n".join(re.findall(r"(?s)```sh\n(.*?)```", MANUAL)).replace("\\\n", " ")
    lines = [re.sub(r"^(mpirun -n \d+ |scripts/)", "", line) for line in blocks.splitlines()]
    lines = [line.partition(" &")[0] for line in lines if line.partition(" ")[0] in PROGRAMS]
    assert len(lines) > 50
    for line in lines:
        command, *words = shlex.split(line.removeprefix("rollcast "), comments=True)
        read_options(command, command, words)
        promised = " ".join(own for own in COMMANDS if own.startswith(command)).split()
        assert {word for word in words if word.startswith("--")} <= set(promised), line


class Majority(Agent):
    """Uses everything that the manual gives an agent of one's own, and asserts what it gets."""

    class Config(AgentConfig):
        bonus: float = 0.0

    @classmethod
    def handles(cls, action_space):
        return isinstance(action_space, gym.spaces.Discrete)

    def policy(self, backend, weights):
        return MajorityPolicy(weights["count"])

    def learner(self, rank):
        config = self.config
        assert config.name.endswith(":Majority")
        assert (config.unroll, config.minibatch, config.schedule_steps) == (8, None, 32)
        assert self.description.observation_space.shape == (4,)
        assert (self.description.action_space.n, self.description.stack) == (2, 1)
        assert isinstance(rank, Rank)
        assert (rank.seed, rank.collective.rank, rank.collective.size) == (5, 0, 1)
        return MajorityLearner(rank.collective, config.bonus)


class MajorityPolicy(Policy):
    def __init__(self, count):
        self.count = count

    def act(self, observation, context):
        assert isinstance(context, Context)
        assert observation[0].shape == (len(context.age), 1, 4)
        assert context.rng is None or isinstance(context.rng, np.random.Generator)
        assert ((context.place >= 0) & (context.place <= 1)).all()
        context.memory["calls"] = context.memory.get("calls", np.zeros(len(context.age))) + 1
        action = np.full(len(context.age), int(self.count[0] > 0))
        return (action,), {"age": context.age}


class MajorityLearner(Learner):
    def __init__(self, collective, bonus):
        self.collective = collective
        self.bonus = bonus
        self.count = np.zeros(1, np.float32)

    def update(self, rollouts, steps):
        (rollout,) = rollouts
        assert isinstance(rollout, Rollout)
        assert (rollout.group, rollout.version) == (0, 0)
        assert rollout.reward.shape == (8, 2)
        assert (rollout.ended == rollout.terminated | rollout.truncated).all()
        assert (rollout.recorded["age"] == rollout.age[:-1]).all()
        assert len(rollout.observations()[0]) == 9 * 2
        ends = {0: 2, 16: 4}[steps]  # the episodes go on through the resume
        assert len(rollout.final_observations(rollout.ended)[0]) == rollout.ended.sum() == ends
        self.count += rollout.reward.sum() + self.bonus
        self.collective.average(self.count)
        self.collective.broadcast(self.count)
        return {"train/count": self.collective.gather(self.count).sum()}

    def weights(self):
        return {"count": self.count.copy()}

    def state(self):
        return {"parameters": self.count}

    def restore(self, state, steps):
        self.count = state["parameters"] + 0 * steps


@pytest.mark.subprocess
def test_the_names_for_training_and_for_ones_own_agent(tmp_path):
    overrides = f"agent={__file__}:Majority", {"agent": {"unroll": 8, "bonus": 0.5}}
    sizes = "environment.count=2", "environment.max_episode_steps=5", "agent.schedule_steps=32"
    keys = {"environment": lambda: gym.make("CartPole-v1"), "run_dir": tmp_path, "seed": 5}
    run = train(*overrides, *sizes, "training.steps=16", **keys)
    assert os.fspath(run) == str(run.path) == str(tmp_path)
    assert (run.summary["steps"], run.summary["mean_return"]) == (16, 5)
    run = train(*overrides, *sizes, "training.steps=32", resume=True, **keys)
    assert run.summary["steps"] == 32

    policy = load_policy(run, f"agent.name={__file__}:Majority", checkpoint=16)
    assert (policy.observation_space.shape, policy.action_space.n) == ((4,), 2)
    action, state = policy.predict(
        observation=np.zeros(4),
        state={"calls": np.array([6.0])},
        episode_start=False,
        deterministic=True,
        action_masks=None,
    )
    assert (action, state["calls"]) == (1, 7)
    with pytest.raises(RollcastError, match=r"agent\.gamma"):
        train("agent.gama=1")


def test_the_names_for_served_environments(shell):
    address = shell.serve("CartPole-v1", "--envs=3", "--workers=1").address
    options = {"render_mode": None, "connect_timeout_s": 30, "step_timeout_s": 30}
    envs = RemoteVectorEnv(
        addresses=[address], num_envs=2, autoreset_mode=AutoresetMode.SAME_STEP, **options
    )
    assert isinstance(envs, VectorEnv)
    observations, _ = envs.reset(seed=0, options={})
    assert envs.step(envs.action_space.sample())[1].tolist() == [1, 1]
    envs.send(actions=envs.action_space.sample())
    assert envs.recv()[1].tolist() == [1, 1]
    assert envs.render() is None
    envs.close()
    with RemoteEnv(address=address, **options) as env:
        assert isinstance(env, gym.Env)
        np.testing.assert_array_equal(env.reset(seed=0)[0], observations[0])
