"""Groups of keys, and the entry that names a plug-in."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from .section import Section


class Group(Section):
    """A section that also accepts shorthand."""

    @model_validator(mode="before")
    @classmethod
    def _read_shorthand(cls, value: Any) -> Any:
        """Read a bare name as `{name: ...}`, and a heading with nothing under it as its defaults."""
        if isinstance(value, str) and "name" in cls.model_fields:
            return {"name": value}
        if not isinstance(value, dict):
            return value
        headings = {name for name, field in cls.model_fields.items() if field.default_factory}
        return {key: item for key, item in value.items() if item is not None or key not in headings}


class PlugIn(Group, extra="allow"):
    """An entry that names a plug-in. Its other keys are the plug-in's parameters."""

    name: Annotated[str, Field(max_length=4096)]

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
