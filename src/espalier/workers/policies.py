"""The models of a run: one, or one for each role, and the frozen ones beside them."""

from pathlib import Path
from typing import Any

from espalier.config.model import Config
from espalier.config.policies import policy_settings, trained_policies
from espalier.model.load import load_policy, share_frozen_weights
from espalier.model.policy import Policy
from espalier.model.settings import ModelSettings
from espalier.rundir.checkpoints import ROLES, TEACHER
from espalier.workers.model_files import find_weights
from espalier.workers.teachers import naming_teacher, teacher_settings


class Policies(dict[str, Policy]):
    """By the names that the trace gives them."""

    def __init__(
        self,
        config: Config,
        *,
        trainable: bool = False,
        checkpoint: Path | None = None,
        adapted: bool = False,
        sharded: bool = False,
        taught: bool = False,
    ) -> None:
        """`adapted` gives a sampler the adapters that a learner will fill. `sharded` is for learners.

        `taught` loads the teachers of policies that are not trainable.
        """
        self._config, self._is_sharded = config, sharded
        self.trained, self.settings = trained_policies(config), policy_settings(config)
        self._starts: dict[str, Policy] = {}
        self.teachers: dict[str, Policy] = {}
        """Of each trained policy."""
        for name, settings in self.settings.items():
            if name in self.trained:
                folder = find_weights(config, checkpoint, name)
                policy = self._load(
                    settings, trainable=trainable, checkpoint=folder, adapted=adapted, seed=config.run.seed
                )
                self[name] = self._share(policy, settings) if policy.adapter else policy
            elif not sharded:
                self[name] = self.start(settings)
        for name in self.trained if (trainable or taught) and config.teacher.name else ():
            self.teachers[name] = self._teacher(name, checkpoint)

    @property
    def main(self) -> Policy:
        """That of the last trained role."""
        return self[self.trained[-1]]

    def folder(self, checkpoint: Path, name: str) -> Path:
        """The main policy lies at the top, so that every checkpoint loads as it lies."""
        return checkpoint if name == self.trained[-1] else checkpoint / ROLES / name

    def start(self, settings: ModelSettings) -> Policy:
        """A model as it was before training. Frozen roles and the KL term use the same copy."""
        if settings.name not in self._starts:
            loaded = self._load(settings, on_host=self._config.optim.offloads("reference"))
            self._starts[settings.name] = self._share(loaded, settings)
        return self._starts[settings.name]

    def _teacher(self, name: str, checkpoint: Path | None) -> Policy:
        config = self._config
        if not config.teacher.is_self:
            with naming_teacher():
                return next(iter(self.teachers.values()), None) or self._load(teacher_settings(config))
        if config.teacher.update_rate == 1:
            return self[name]
        folder = find_weights(config, checkpoint, name)
        if checkpoint and (saved := self.folder(checkpoint, name) / TEACHER).is_dir():
            folder = saved
        # As a trainable model it has fp32 masters, in which the small steps of an average survive.
        settings = self.settings[name].model_copy(update={"replay_routing": False})
        teacher = self._load(settings, trainable=True, checkpoint=folder, seed=config.run.seed)
        if teacher.adapter and not self._is_sharded:
            share_frozen_weights(teacher, self[name])
        return teacher

    def _load(self, settings: ModelSettings, *, on_host: bool = False, **options: Any) -> Policy:
        if not self._is_sharded:
            return load_policy(settings, **options)
        from espalier.learn.shard_loading import Sharded

        placement = Sharded(self._config.cluster.sequence_parallel, on_host=on_host)
        return load_policy(settings, placement=placement, **options)

    def _share(self, policy: Policy, settings: ModelSettings) -> Policy:
        """With adapters, each base model is in memory once."""
        alike = [other for name, other in self.items() if self.settings[name] == settings]
        if settings.lora and alike and not self._is_sharded:
            share_frozen_weights(policy, alike[0])
        return policy
