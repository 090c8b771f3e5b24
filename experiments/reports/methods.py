"""Finds which configurations on different environments are the same method."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from rollcast.experiments.reports.studies import Study


def name_methods(studies: Sequence[Study]) -> list[str]:
    """Name each study by its agent, and by the settings that set it apart on every environment."""
    names: dict[int, str] = {}
    for agent in {study.agent for study in studies}:
        own = [study for study in studies if study.agent == agent]
        names |= dict(zip(map(id, own), _names_for_one_agent(own), strict=True))
    return [names[id(study)] for study in studies]


def _names_for_one_agent(studies: Sequence[Study]) -> list[str]:
    """Name one agent's studies by the settings that vary on every environment.

    A value that only some environments have is taken to be a preset's. If leaving it out gives
    studies of one environment the same name, only one with the most runs keeps that name.
    """
    by_environment = defaultdict(list)
    for study in studies:
        by_environment[study.env_id].append(study)
    varying = {key for peers in by_environment.values() for key in _varying_keys(peers)}
    everywhere = set.intersection(
        *({x for peer in peers for x in _words(peer, varying)} for peers in by_environment.values())
    )

    shared = [[word for word in _words(study, varying) if word in everywhere] for study in studies]
    sizes = defaultdict(list)
    for study, words in zip(studies, shared, strict=True):
        sizes[study.env_id, *words].append(len(study.runs))
    largest = {rivals: heapq.nlargest(2, counts) for rivals, counts in sizes.items()}
    names = []
    for study, words in zip(studies, shared, strict=True):
        runner_up = largest[study.env_id, *words][1:]
        is_clear = all(count < len(study.runs) for count in runner_up)
        names.append(" ".join([study.agent, *(words if is_clear else _words(study, varying))]))
    return names


def _varying_keys(peers: Sequence[Study]) -> set[str]:
    keys = {key for peer in peers for key in peer.settings}
    if all(
        x.settings.get("agent.schedule_steps") == x.settings.get("training.steps") for x in peers
    ):
        keys.discard("agent.schedule_steps")  # by default it follows training.steps
    return {key for key in keys if len({str(peer.settings.get(key)) for peer in peers}) > 1}


def _words(study: Study, keys: set[str]) -> list[str]:
    return [f"{key}={study.settings.get(key)}" for key in sorted(keys)]
