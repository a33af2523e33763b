"""Spec and status types for A/B tests."""

from datetime import datetime
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from slicewise.api import names
from slicewise.api.schema import Count, Number, ShortName, Struct, Text, ValidationRule, distinct, keyed_by
from slicewise.api.template import Gpu, Model, Server, Template


class Variant(Struct):
    """An alternative model for a share of the users. If server or gpu is not set, the stable revision's is used."""

    name: ShortName
    """The variant's name. Users are assigned by name, so they stay with the variant when its model changes."""
    percent: Annotated[Count, Field(ge=0, le=100)]
    """The percent of users that this variant serves."""
    model: Model
    server: Server | None = None
    gpu: Gpu | None = None

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "!has(self.gpu) || !has(self.gpu.profile) || self.gpu.profile != 'auto'",
            lambda self: not (self.gpu and self.gpu.is_auto),
            "a variant cannot use profile auto; name a profile, or omit gpu to use the same size as spec.model",
            field="gpu",
        ),
    )

    @property
    def key(self) -> str:
        return self.name

    def template(self, base: Template) -> Template:
        """A variant of a pool's member is in that pool too, unless its settings call for pods of its own."""
        own = Template(model=self.model, server=self.server or base.server, gpu=self.gpu or base.gpu, pod=base.pod)
        needs_pods = own.gpu or own.model.cache or own.needs_own_process
        return own if needs_pods else own.model_copy(update={"model_pool": base.model_pool})


class Experiment(Struct):
    """An A/B test. Users who are not assigned to a variant are served by spec.model."""

    sticky_header: Annotated[Text, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=64)] = names.USER_HEADER
    """The request header that identifies the user. Requests without it are split at random."""
    variants: Annotated[list[Variant], AfterValidator(distinct)] = Field(
        min_length=1, max_length=10, json_schema_extra=keyed_by("name")
    )
    """The models to compare with spec.model."""
    missing_reward: Number | None = None
    """The reward of a user who sends no feedback, such as 0 for clicks. By default such users are left out."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "self.variants.map(v, v.percent).sum() <= 100",
            lambda self: sum(variant.percent for variant in self.variants) <= 100,
            "the variants' percents must not add up to more than 100",
            field="variants",
        ),
    )


class Effect(Struct):
    """A variant's mean reward minus spec.model's. All variants' intervals hold together with 95% confidence."""

    estimate: float
    """The difference measured so far."""
    low: float
    """The lower end of the confidence interval."""
    high: float
    """The upper end of the confidence interval."""


class Arm(Struct):
    """The results of one group of users, who are all served by the same model."""

    variant: str | None = None
    """The variant's name. It is absent for the control group, which spec.model serves."""
    revision: str
    """The revision that serves this group."""
    percent: int
    """The percent of users that this group should have."""
    users: int = 0
    """How many distinct users have been served. In a large experiment it is an estimate."""
    rated_users: int = 0
    """How many of those users have sent a reward."""
    mean_reward: float | None = None
    """The mean reward. Each user counts once, with the mean of their own rewards."""
    effect: Effect | None = None


class ExperimentStatus(Struct):
    """The results since the experiment's models, percents or stickyHeader last changed."""

    ledger: str
    """The ID under which the operator stores this experiment's users and rewards."""
    started_at: datetime
    """When counting began."""
    arms: list[Arm]
    """The control group (spec.model), unless the variants take all users, followed by the variants."""
    is_split_off: bool = False
    """True on a sample ratio mismatch: the groups' sizes do not fit their percents. No winner is declared then."""
    winner: str | None = None
    """The best variant's revision if it significantly beats spec.model, or spec.model's if that beats them all."""
    message: str = ""
    """A summary of the results."""
