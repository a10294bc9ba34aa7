"""Applies the guards of a config to each row of metrics in turn."""

from collections import deque
from dataclasses import dataclass
from statistics import fmean

from espalier.config.guards import Guard, GuardSettings, Past, Row


@dataclass(frozen=True)
class Violation:
    guard: str
    action: str
    since: int
    """The first step whose weights looked wrong."""
    message: str


class Guards:
    def __init__(self, settings: GuardSettings, trusts_teacher: bool = True) -> None:
        self._trusts_teacher = trusts_teacher
        self._guards = {name: guard for name, guard in settings if isinstance(guard, Guard)}
        self._pasts = {name: Past() for name in self._guards}
        self._recent: dict[str, deque[tuple[int, float] | None]] = {
            name: deque(maxlen=2 * guard.patience) for name, guard in self._guards.items()
        }
        self._warned: set[str] = set()
        self._first_rewards: list[float] = []
        self._rewards: deque[float] = deque(maxlen=5)
        self._first_spread = 0.0
        self._first_kls: list[float] = []
        self._kls: deque[float] = deque(maxlen=5)

    def see(self, row: Row) -> list[Violation]:
        """The guards that this row violates."""
        self._note_progress(row)
        violations = []
        for name, guard in self._guards.items():
            if guard.action == "off" or row.get(guard.metric) is None:
                continue
            recent, fault = self._recent[name], guard.fault(row, self._pasts[name])
            if fault is None:
                self._pasts[name].add(row[guard.metric])
            is_wrong = fault is not None and not (guard.excused_by_reward and self._has_progressed())
            recent.append((row["step"], row[guard.metric]) if is_wrong else None)
            wrong = list(filter(None, recent))
            if not wrong:
                self._warned.discard(name)
            if is_wrong and len(wrong) >= guard.patience and name not in self._warned:
                if guard.action == "warn":
                    self._warned.add(name)
                values = ", ".join(f"{value:.3g}" for _, value in wrong[-5:])
                often = f"in {len(wrong)} of the steps since step {wrong[0][0]}"
                evidence = f"{guard.metric} was {fault} {often} ({values})."
                violations.append(
                    Violation(name, guard.action, wrong[0][0] - guard.lag, f"{evidence} {guard.advice}")
                )
        return violations

    def _note_progress(self, row: Row) -> None:
        if (kl := row.get("kl_to_teacher")) is not None:
            self._kls.append(kl)
            self._first_kls = [*self._first_kls, kl][:3]
        if row.get("reward") is not None:
            self._rewards.append(row["reward"])
            if len(self._first_rewards) < 3:
                self._first_rewards.append(row["reward"])
                self._first_spread = max(self._first_spread, row.get("group_std") or 0.0)

    def _has_progressed(self) -> bool:
        """The reward has risen by half of a group's first spread, or the KL to a teacher has halved."""
        if self._trusts_teacher and self._kls and fmean(self._kls) < fmean(self._first_kls) / 2:
            return True
        return (
            bool(self._rewards) and fmean(self._rewards) > fmean(self._first_rewards) + self._first_spread / 2
        )
