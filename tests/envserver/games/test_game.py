"""Finding PettingZoo environments, and stepping them as groups."""

import json
import re
from contextlib import closing

import numpy as np
import pytest
from games import GAMES, NIM, Cues, Echo, OwnLast, PaidThroughLast, ScriptedTurns
from pettingzoo.utils import aec_to_parallel
from processes import ROOT

from rollcast.envserver.check.random_play import random_action
from rollcast.envserver.games.game import Game
from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.group_host import GroupHost
from rollcast.proto.codec import ProtocolError, decode, encode
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("name", "players"),
    [
        ("pettingzoo.classic.tictactoe_v3", ["player_1", "player_2"]),
        ("pettingzoo.classic.tictactoe_v3:raw_env", ["player_1", "player_2"]),
        ("classic/connect_four_v3", ["player_0", "player_1"]),
        ("mpe/simple_speaker_listener-v4", ["speaker_0", "listener_0"]),
        ("mpe2.simple_spread_v4:env", ["agent_0", "agent_1", "agent_2"]),
        (f"{GAMES}:Cues", ["red_0", "red_1", "blue_0"]),
    ],
)
def test_a_game_is_found_by_its_module_id_factory_or_class(name, players):
    description = describe(Recipe(name))
    assert description.players == players
    assert Description.from_data(description.to_data()).interface == description.interface


def test_a_group_gives_what_pettingzoos_own_parallel_environment_does():
    from mpe2 import simple_spread_v4

    theirs = simple_spread_v4.parallel_env()
    rng = np.random.default_rng(0)
    with closing(make_group(Recipe("mpe2.simple_spread_v4", state=True), 1)) as group:
        observation = group.reset([3])
        assert observation[2][0].tolist() == [x.tolist() for x in theirs.reset(seed=3)[0].values()]
        while theirs.agents:
            (action,) = random_action(group.description, observation, rng)
            seen, rewards, *_ = theirs.step(dict(zip(theirs.agents, action[0], strict=True)))
            step = group.step((action,))
            observation = step.final_observation or step.observation
            assert observation[1][0].tolist() == list(rewards.values())
            assert observation[2][0].tolist() == [x.tolist() for x in seen.values()]
            assert observation[3][0].tolist() == theirs.state().tolist()
    assert observation[0].tolist() == [[3, 3, 3]]
    assert step.truncated.all()


def test_a_game_is_rendered_though_it_was_made_with_no_render_mode():
    with closing(make_group(Recipe("classic/connect_four_v3"), 1)) as group:
        group.reset([0])
        (preview,) = group.look([0])
    assert preview.frames[0].shape == (774, 891, 3)


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("observe", lambda agent: [0, 0, 0], r"gave a an observation of shape \(3,\)"),
        ("observe", lambda agent: [0.5, 0], "gave a an observation with 0.5 in it"),
        ("_was_dead_step", lambda action: None, "b has ended, and is still selected"),
        ("possible_agents", ("a", "b"), "a player 'c'. Add it to `possible_agents`"),
        ("possible_agents", (), "has no `possible_agents`"),
    ],
)
def test_a_games_mistake_is_named(method, replacement, message):
    env = ScriptedTurns()
    if method == "possible_agents":
        env.observe = lambda agent: [0, 0]
    setattr(env, method, replacement)

    def play():
        game = Game(env, Recipe("Mine"))
        game.reset()
        for _ in range(5):
            game.step((np.zeros(3, int),))

    with pytest.raises(RollcastError, match=message):
        play()


def rewards_by_step(env, choose=lambda seen: [0, 0], limit=None):
    """Play two games, and return each step's rewards in the second."""
    game = Game(env, Recipe("Mine", max_episode_steps=limit))
    for _ in range(2):
        observation, _ = game.reset()
        rewards, ended = [], ()
        while not any(ended):
            observation, _, *ended, _ = game.step((np.array(choose(observation[2])),))
            rewards.append(observation[1].tolist())
    return rewards


@pytest.mark.parametrize("flag", [False, True], ids=["in turns", "in parallel"])
@pytest.mark.parametrize(
    "keeps",
    ["both", "last", "last at the end", "rewards, never cleared", "rewards, never accumulated"],
)
def test_each_reward_is_paid_once_whichever_record_has_it(keeps, flag):
    rewards = rewards_by_step(PaidThroughLast(keeps, flag))
    assert np.sum(rewards, axis=0).tolist() == [22, 22]
    if flag:
        assert rewards == [[11, 11], [11, 11]]
    cut = rewards_by_step(PaidThroughLast(keeps, flag), limit=1)
    assert cut == ([[11, 11]] if flag else [[1, 10]])


def test_a_games_own_last_is_asked():
    assert np.sum(rewards_by_step(OwnLast()), axis=0).tolist() == [122, 122]


@pytest.mark.parametrize("convert", [lambda env: env, aec_to_parallel], ids=["aec", "converted"])
@pytest.mark.parametrize("moves", [2, 3, 6])
def test_a_player_sees_the_last_move_though_the_game_claims_to_be_parallel(moves, convert):
    rewards = rewards_by_step(convert(Echo(moves)), lambda seen: [1, seen[1] % 2])
    assert np.sum(rewards, axis=0).tolist() == [0, moves // 2]
    assert len(rewards) == moves


def test_a_state_that_is_asked_for_must_exist():
    assert Game(Cues(), Recipe("Mine", state=True)).observation_space[-1].shape == (1,)
    with pytest.raises(RollcastError, match=r"has no state\(\)"):
        describe(Recipe(NIM, state=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda roles: roles[0]["players"].append("third"),
        lambda roles: roles[0].update(players=["same", "same"]),
        lambda roles: roles[0].update(players=[1, 2]),
        lambda roles: roles.append("text"),
    ],
)
def test_roles_that_do_not_match_the_spaces_are_refused(change):
    data = describe(Recipe(NIM)).to_data()
    change(data["roles"])
    with pytest.raises(ProtocolError):
        Description.from_data(data)


@pytest.mark.slow
def test_check_knows_games(cli):
    output = cli.run("rollcast", "check", f"{GAMES}:Cues", "--kwarg", "masked=true", "--state")
    assert re.search(
        r"players +red_0, red_1\n.*\nactions +Discrete\(2, start=1\) with a mask", output
    )
    assert re.search(r"state +Box.*\nspeed.*\n.*\nseed +repeats", output)


def test_the_pages_game_vectors_are_those_of_a_worker():
    page = (ROOT / "docs/protocol.md").read_text().partition("### A game")[2]
    recipe = Recipe(NIM, max_episode_steps=1)
    roles = json.loads(re.search(r"(?s)```json\n(.*?)```", page)[1])
    assert describe(recipe).to_data()["roles"] == roles
    messages = [
        [bytes.fromhex(frame) for frame in re.split(r"(?m)^\d+: ", block)[1:]]
        for block in re.findall(r"(?s)```text\n(.*?)```", page)
    ]
    assert len(messages) == 4
    host = GroupHost(recipe)
    host.admit("r", 0, 0, 1)
    for frames, expected in zip(messages[::2], messages[1::2], strict=True):
        request = decode(frames)
        assert list(map(bytes, encode(host.handle(request), request.fields["id"]))) == expected


def test_the_manuals_game_is_as_short_as_it_says():
    example = (ROOT / "examples/nim.py").read_text()
    assert "nim.py) is a whole game in under 40 lines" in (ROOT / "docs/games.md").read_text()
    assert len(example.splitlines()) < 40
