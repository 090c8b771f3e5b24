"""What a worker does before it takes requests."""

import psutil


def test_every_worker_of_a_compiled_task_has_loaded_numba_before_a_time_out_can_run(shell):
    server = shell.serve("CartPole-v1", "--workers", 2)
    workers = psutil.Process(server.pid).children()
    loaded = [any("llvmlite" in file.path for file in x.memory_maps()) for x in workers]
    assert loaded == [True, True]
