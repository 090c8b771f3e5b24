"""Defaults, presets and overrides, and what is said of a mistake in them."""

import pytest
from configs import make_config
from pydantic import ValidationError

from rollcast.agents.bases.registry import built_in_agents
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.config.presets import presets
from rollcast.experiments.config.schema import has_trait, keys_with
from rollcast.experiments.config.validation import validate
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.config import Trait, updated
from rollcast.runtime.errors import RollcastError


def config(*overrides, served=None):
    return make_config(parse(overrides), served)


def test_the_command_line_beats_a_tuned_preset_which_beats_the_defaults():
    agent = config("agent.epochs=3").agent
    assert (agent.epochs, agent.gamma, agent.value_coef) == (3, 0.98, 0.5)


def test_an_id_takes_its_own_preset_and_never_cartpoles():
    assert config("environment.id=Acrobot-v1") == config("environment=acrobot")
    assert config("environment.id=ALE/Breakout-v5").agent == config("environment=atari").agent
    assert config("environment.id=ALE/Pong-v5").agent == config("environment=pong").agent
    assert config("environment.id=TetrisB-v0").agent == config("environment=tetris").agent
    assert config("environment={id:Acrobot-v1}") == config("environment=acrobot")
    other = config("environment.id=MountainCar-v0")
    assert (other.training.target_return, other.agent.gamma) == (None, 0.99)


def test_a_served_name_selects_a_preset_and_is_never_itself_made():
    servers = "environment.servers=[127.0.0.1:5555]"
    known = config(servers, served="Acrobot-v1")
    assert (known.agent.gae_lambda, known.environment.count) == (0.94, None)
    assert config(servers, served="ALE/../evil.py:make").environment.id is None


@pytest.mark.slow
@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid_for_every_agent_and_divides_among_eight_ranks(name):
    assert presets()[name].get("agents", {}).keys() <= built_in_agents().keys()
    for agent in built_in_agents():
        composed = config(f"environment={name}", f"agent={agent}")
        assert (composed.environment.count or 0) % 8 == (composed.agent.minibatch or 0) % 8 == 0


def test_values_are_read_as_people_type_them():
    typed = config(
        "training.steps=1e5",
        "training.target_return=null",
        "experiment=2026",
        "outputs=/home/zoë/my runs (new)",
        "agent.hidden=[32, 16]",
        "+environment.kwargs.size=3",
        "environment.kwargs.deep.on=True",
        "environment.servers=localhost:5555",
        "environment.wrappers=['TimeLimit(9)']",
        "testing.episodes=${environment.kwargs.size}",
    )
    assert (typed.training.steps, typed.training.target_return) == (100_000, None)
    assert (typed.experiment, typed.outputs) == ("2026", "/home/zoë/my runs (new)")
    assert (typed.agent.hidden, typed.testing.episodes) == ((32, 16), 3)
    assert typed.environment.kwargs == {"size": 3, "deep": {"on": True}}
    assert typed.environment.servers == ["tcp://127.0.0.1:5555"]
    assert typed.environment.wrappers == ["TimeLimit(9)"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.gama=0.9", "no key agent.gama. Did you mean agent.gamma?"),
        ("trainig.steps=5", "no key trainig.steps. Did you mean training.steps?"),
        ("lr=0.1", "Did you mean agent.lr?"),
        ("enviroment=pong", "Did you mean environment?"),
        ("layout.zzz=1", "Choose from layout.ranks"),
        ("agent=pop", "Did you mean ppo?"),
        ("environment=cartpol", "Did you mean cartpole?"),
        ("environment=MountainCar-v0", "write environment.id=MountainCar-v0"),
        ("agent.gamma=2", "agent.gamma is 2, but input should be less than or equal to 1."),
        ("agent.lr=nan", "finite"),
        ("training=5", "training is a section"),
        ("environment.step_timeout_s=1e9", "less than or equal to 1000000"),
        ("seed=1,2", "several values"),
        ("seed", "Write KEY=VALUE"),
        ("seed=${nothing}", "nothing"),
        ("experiment=../up", "one folder's name"),
        ("environment.servers=[a:1,a:1]", "twice"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_fix(override, message):
    with pytest.raises(RollcastError) as error:
        config(override)
    assert message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_config_reads_back_however_an_editor_saved_it(tmp_path, encoding):
    saved = config(
        "experiment=zoë", "agent.lr=1e-5", "agent.hidden=[4]", "environment.kwargs.x=inf"
    )
    folder = RunFolder(tmp_path)
    folder.write_config(saved)
    path = tmp_path / "config.yaml"
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert validate(folder.read_config()) == saved


def test_runs_never_share_a_folder(tmp_path):
    settings = config(f"outputs={tmp_path}")
    first = RunFolder.create(settings)
    second = RunFolder.create(settings)
    assert first != second
    first.write_config(settings)
    with pytest.raises(RollcastError, match="already holds a run"):
        RunFolder.create(config(f"run_dir={first.path}"))


def test_a_change_to_a_resolved_section_is_validated():
    layout = config().layout
    assert updated(layout, actors=3).actors == 3
    with pytest.raises(ValidationError, match="actors"):
        updated(layout, actors=0)


@pytest.mark.parametrize(
    ("trait", "keys"),
    [
        ("HAS_PRESETS", "agent environment executor"),
        ("AUTO_SIZED", "layout.actors layout.workers layout.threads environment.group_size"),
        (
            "AFFECTS_SIZES",
            "layout.ranks layout.envs executor.nodes environment.count environment.servers",
        ),
        ("NOT_REPEATED", "run_dir resume algo_spec layout.mapping"),
        (
            "SET_ON_SERVER",
            "environment.kwargs environment.wrappers environment.max_episode_steps "
            "environment.vectorize environment.isolate environment.python",
        ),
        (
            "DEFINES_ENVIRONMENT",
            "environment.id environment.kwargs environment.wrappers environment.max_episode_steps",
        ),
        (
            "MAY_CHANGE_ON_RESUME",
            "executor checkpoint trace layout.actors layout.workers layout.threads "
            "environment.servers environment.max_restarts environment.step_timeout_s "
            "environment.connect_timeout_s",
        ),
        (
            "MAY_CHANGE_IN_TEST",
            "environment testing seed layout.inference layout.bitstream agent.name agent.network",
        ),
        (
            "NOT_COMPARED",
            "seed run_dir outputs experiment num_replicas executor trace checkpoint testing",
        ),
    ],
)
def test_each_trait_is_still_on_the_keys_that_users_rely_on(trait, keys):
    assert set(keys_with(Trait[trait])) >= set(keys.split())


def test_a_trait_covers_a_sections_keys_and_not_a_longer_name():
    assert has_trait("checkpoint.keep", Trait.MAY_CHANGE_ON_RESUME)
    assert has_trait("environment.kwargs.g", Trait.SET_ON_SERVER)
    assert not has_trait("agent.network_kwargs", Trait.MAY_CHANGE_IN_TEST)
    assert not has_trait("agent.lr", Trait.MAY_CHANGE_ON_RESUME)
