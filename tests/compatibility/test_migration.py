"""Format 1 is brought up to format 2 in one place, and nothing is left for a reader to guess."""

from pathlib import Path

import pytest

from rollcast.experiments.config.overrides import flatten
from rollcast.experiments.config.schema import has_trait
from rollcast.experiments.config.validation import validate
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.config import Trait
from rollcast.runtime.migration import migrated_config

STORED = sorted(x.parent for x in Path(__file__).parent.glob("format-1*/**/config.yaml"))


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_a_migrated_config_has_every_key_and_keeps_each_stored_value(folder):
    run = RunFolder(folder)
    migrated = flatten(migrated_config(run.stored_config()))
    today = flatten(validate(run.read_config()).model_dump(exclude={"resume"}))
    assert [key for key in today.keys() - migrated if not has_trait(key, Trait.NOT_COMPARED)] == []
    stored = flatten(run.stored_config())
    assert stored.pop("format") == 1
    assert stored.items() <= migrated.items()


@pytest.mark.parametrize(("steps", "stretches"), [(1000, True), (128, False)])
def test_a_schedule_as_long_as_its_run_was_left_to_follow_it(tmp_path, steps, stretches):
    text = (STORED[0] / "config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(text.replace("  steps: 128", f"  steps: {steps}"))
    assert RunFolder(tmp_path).read_config()["training"]["stretch_schedules"] is stretches


def test_a_stored_reward_scale_stands_until_a_return_outgrows_it():
    state = RunFolder(Path(__file__).parent / "format-1-later/rainbow").last_checkpoint().state
    assert (state["return_moments"][0] > 0, state["return_peak"]) == (True, 0)
