"""Which faults count against the restart budget."""

from rollcast.learner.events import Event, FaultDeduplicator


def test_one_death_is_one_incident_however_many_groups_notice():
    fault_deduplicator = FaultDeduplicator(window=3)

    def is_new(server, symptom, rounds):
        return fault_deduplicator.is_new(Event("", "fault", server, symptom), rounds)

    assert is_new("a", "lost 0", 10)
    assert not is_new("a", "lost 1", 10) and not is_new("a", "unreachable 0", 12)
    assert is_new("b", "lost 2", 12) and is_new("", "", 12) and is_new("", "", 12)
    assert is_new("a", "lost 1", 12)  # it had been opened again since
    assert is_new("a", "lost 0", 16)
