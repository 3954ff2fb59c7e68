"""Where each worker's time and memory go."""

from dataclasses import dataclass
from time import monotonic

from vecrt.supervisor.supervisor import Supervisor


@dataclass(frozen=True)
class WorkerStats:
    """One worker, since the envs were built.

    Attributes:
        envs: The envs that it steps.
        pid: Its process id, on its own machine.
        env_seconds: Time spent stepping and resetting envs and storing their results.
        waiting_seconds: All other time: waiting for the caller or for slower workers.
        slowest_env: The env that took the most time, which was `slowest_env_seconds`.
        restarts: How often any one of its envs was rebuilt after a failure, at most.
        memory_bytes: The resident memory that it has gained since it started.
    """

    envs: range
    pid: int
    env_seconds: float
    waiting_seconds: float
    slowest_env: int
    slowest_env_seconds: float
    restarts: int
    memory_bytes: int


def measure(supervisor: Supervisor) -> list[WorkerStats]:
    elapsed = monotonic() - supervisor.started
    stats = []
    for worker, span in enumerate(supervisor.spans):
        seconds = supervisor.board.seconds[span.start : span.stop]
        pid, memory = supervisor.backend.inspect(worker)
        total = float(seconds.sum())
        stats.append(
            WorkerStats(
                envs=span,
                pid=pid,
                env_seconds=total,
                waiting_seconds=max(0.0, elapsed - total),
                slowest_env=span[seconds.argmax()],
                slowest_env_seconds=float(seconds.max()),
                restarts=max(len(supervisor.histories[env].causes) for env in span),
                memory_bytes=memory,
            )
        )
    return stats
