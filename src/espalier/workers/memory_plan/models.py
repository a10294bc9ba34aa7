"""The footprints of all the models that a run holds."""

from dataclasses import dataclass
from pathlib import Path

from espalier.config.model import Config
from espalier.config.policies import policy_settings, trained_policies
from espalier.learn.critic import critic_model
from espalier.model.settings import ModelSettings
from espalier.rundir.checkpoints import CRITIC, ROLES
from espalier.workers.memory_plan.footprint import Footprint, footprint
from espalier.workers.memory_plan.hardware import Hardware
from espalier.workers.teachers import naming_teacher, teacher_settings


@dataclass(frozen=True)
class Footprints:
    """Each is by the name of its model, as those of one name may share weights."""

    trained: list[tuple[str, Footprint]]
    frozen: dict[str, Footprint]
    """Of the roles that are not trained."""
    references: dict[str, Footprint]
    teacher: Footprint | None
    """One that is another model."""
    critic: Footprint | None

    @classmethod
    def of(cls, config: Config, hardware: Hardware, checkpoint: Path | None) -> "Footprints":
        def measure(settings: ModelSettings, key: str = "model", *, trained: bool = False) -> Footprint:
            settings = settings if trained else settings.model_copy(update={"lora": None, "freeze": ()})
            return footprint(settings, hardware.device, hardware.dtype, key=key, trained=trained)

        roles, names = policy_settings(config), trained_policies(config)
        start = checkpoint or config.run.start_from
        trained = [
            (roles[name].name, measure(_saved(roles[name], start, f"{ROLES}/{name}", ""), trained=True))
            for name in names
        ]
        frozen = {own.name: measure(own) for name, own in roles.items() if name not in names}
        teacher = critic = None
        if config.teacher.name and not config.teacher.is_self:
            with naming_teacher():
                teacher = measure(teacher_settings(config))
        if config.has_critic:
            settings = _saved(critic_model(config.critic, config.model), checkpoint, CRITIC)
            critic = measure(settings, "critic", trained=True)
        return cls(trained, frozen, dict(trained) if config.needs_reference else {}, teacher, critic)


def _saved(settings: ModelSettings, start: Path | str | None, *places: str) -> ModelSettings:
    """Whole weights in a checkpoint are loaded without the model that they came from."""
    for folder in (Path(start, place) for place in places) if start else ():
        if (folder / "config.json").is_file():
            return settings.model_copy(update={"name": str(folder), "revision": None})
    return settings
