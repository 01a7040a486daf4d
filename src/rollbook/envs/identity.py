"""Which env this is, learned from the env itself."""

from dataclasses import dataclass
from typing import Any

from rollbook.digests import JSON, json_digest
from rollbook.envs.wrappers import walk_with_sub_envs


@dataclass(frozen=True)
class EnvIdentity:
    name: str  # The task's, for people: "CartPole-v1", "Pendulum-v1(g=2)" or "env.py:Ten".
    digest: str  # Equal for the same task under the same wrappers.
    description: dict[str, JSON]

    def __hash__(self) -> int:
        return hash(self.digest)

    @classmethod
    def named(cls, name: str) -> "EnvIdentity":
        """For an env of which only a name is known."""
        return cls(name, json_digest(name), {"id": name})

    @property
    def task(self) -> str:
        """A digest that is equal wherever scores mean the same, whatever the agent is shown."""
        return str(self.description.get("task", self.digest))

    @property
    def method(self) -> tuple[str, ...]:
        """The wrappers that change only what the agent sees or learns from, innermost first."""
        return tuple(self.description.get("wrappers", ()))

    def difference(self, other: "EnvIdentity") -> str:
        return f"the env {self.name}, not {other.name}"


def identify(env: Any) -> EnvIdentity:
    *_, base = walk_with_sub_envs(next(iter(getattr(env, "originals", ())), env))
    return EnvIdentity.named(getattr(getattr(base, "spec", None), "id", type(base).__name__))
